"""Tell a damaged file of a run or an adapter by name, before a library trips over it or passes it on."""

import json
import re
import zlib
from pathlib import Path

import torch
from jinja2 import Environment
from peft import PeftConfig
from safetensors.torch import load, save
from torch import Tensor

from lora_ffn.runs.record import WEIGHTS
from lora_ffn.storage import parse_json, reading

# The JSON files of a run that libraries read, and the keys without which each is of no use.
_JSON_KEYS: dict[str, tuple[str, ...]] = {
    "tokenizer.json": ("model", "added_tokens"),
    "tokenizer_config.json": ("tokenizer_class",),
    "generation_config.json": ("eos_token_id",),
    "special_tokens_map.json": (),
    "added_tokens.json": (),
    "vocab.json": (),
}


def weights_file(weights: dict[str, Tensor]) -> bytes:
    """A safetensors file with the CRC-32 of its tensors in its metadata, which goes when PEFT saves other weights."""
    content = save(weights, {"format": "pt", "crc32": "0" * 8})
    # Written over the placeholder in a fixed order: the library's own varies, and equal weights should be equal bytes.
    metadata = f'"__metadata__":{{"format":"pt","crc32":"{_crc(content)}"}}'
    return re.sub(rb'"__metadata__":\{.*?\}', metadata.encode(), content, count=1)


def _header_end(content: bytes) -> int:
    return 8 + int.from_bytes(content[:8], "little")


def _crc(content: bytes) -> str:
    return f"{zlib.crc32(memoryview(content)[_header_end(content) :]):08x}"


def _checked_tensors(path: Path) -> dict[str, Tensor]:
    content = path.read_bytes()
    tensors = load(content)
    stored = json.loads(content[8 : _header_end(content)]).get("__metadata__", {}).get("crc32")
    if stored and stored != _crc(content):
        raise ValueError("its weights do not match their checksum")
    return tensors


def read_adapter_files(folder: str | Path) -> tuple[PeftConfig, dict[str, Tensor]]:
    """The config and the weights of any saved adapter."""
    path = next(filter(Path.exists, (Path(folder, WEIGHTS), Path(folder, "adapter_model.bin"))), Path(folder, WEIGHTS))
    with reading(path):
        tensors = _checked_tensors(path) if path.name == WEIGHTS else torch.load(path, "cpu", weights_only=True)
        if not tensors or not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise ValueError("its weights are missing or not finite")
    with reading(path := Path(folder, "adapter_config.json")):
        if parse_json(path, "peft_type")["peft_type"] == "LORA":  # other kinds are refused as such by the caller
            parse_json(path, "r", "lora_alpha", "target_modules")
        config = PeftConfig.from_pretrained(str(folder))
        if config.peft_type == "LORA" and not config.rank_pattern:
            ranks = {len(tensor) for name, tensor in tensors.items() if name.endswith("lora_A.weight")}
            if not isinstance(config.lora_alpha, int | float) or any(rank % config.r for rank in ranks):
                raise ValueError('its "r" or "lora_alpha" does not fit the weights')
    return config, tensors


def check_run_files(folder: str | Path) -> None:
    """Of a finished run or a checkpoint, whose run.json has been read."""
    read_adapter_files(folder)
    for name, keys in _JSON_KEYS.items():
        with reading(path := Path(folder, name)):
            if path.exists() or name == "tokenizer_config.json":
                parse_json(path, *keys)
    with reading(path := Path(folder, "chat_template.jinja")):  # without it, the run would be prompted in another form
        source = path.read_text(encoding="utf-8")
        if "{{" not in source:
            raise ValueError("it holds no template")
        plain = re.sub(r"(\{%[-+]?\s*(?:end)?)generation\b", r"\1with", source)  # transformers' own tag
        Environment(extensions=["jinja2.ext.loopcontrols"]).parse(plain)
