"""Tell a damaged file of a run or an adapter by name, before a library trips over it or passes it on."""

import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from jinja2 import Environment
from peft import PeftConfig
from safetensors.torch import load, save
from torch import Tensor

from lora_ffn.errors import LoraFfnError
from lora_ffn.runs.record import WEIGHTS

# The JSON files of a run that libraries read, and the keys without which each is of no use.
_JSON_KEYS: dict[str, tuple[str, ...]] = {
    "tokenizer.json": ("model", "added_tokens"),
    "tokenizer_config.json": ("tokenizer_class",),
    "generation_config.json": ("eos_token_id",),
    "special_tokens_map.json": (),
    "added_tokens.json": (),
    "vocab.json": (),
}


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Blame `path` for a failure in the block. Parsers raise every kind of exception on a damaged file."""
    try:
        yield
    except Exception as error:
        problem = "is missing" if not path.exists() else f"is damaged: {' '.join(str(error).split())[:200].rstrip('.')}"
        raise LoraFfnError(f"{path} {problem}. Restore it from a copy or from a checkpoint.") from None


def read_json(path: Path, *keys: str) -> dict[str, Any]:
    with reading(path):
        values = json.loads(path.read_bytes())
        if not isinstance(values, dict):
            raise ValueError("it holds no JSON object")
        if missing := [key for key in keys if key not in values]:
            raise ValueError(f'it has no "{missing[0]}"')
        return values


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


def check_adapter_files(folder: str | Path) -> None:
    """Of any saved LoRA adapter."""
    path = Path(folder, WEIGHTS)
    with reading(path):
        content = path.read_bytes()
        tensors = load(content)
        stored = json.loads(content[8 : _header_end(content)]).get("__metadata__", {}).get("crc32")
        if stored and stored != _crc(content):
            raise ValueError("its weights do not match their checksum")
        if not tensors or not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise ValueError("its weights are missing or not finite")
    path = Path(folder, "adapter_config.json")
    if read_json(path, "peft_type")["peft_type"] == "LORA":  # other kinds are refused as such by whatever reads them
        read_json(path, "r", "lora_alpha", "target_modules")
    with reading(path):
        config = PeftConfig.from_pretrained(str(folder))
        if config.peft_type == "LORA" and not config.rank_pattern:
            ranks = {len(tensor) for name, tensor in tensors.items() if name.endswith("lora_A.weight")}
            if not isinstance(config.lora_alpha, int | float) or any(rank % config.r for rank in ranks):
                raise ValueError('its "r" or "lora_alpha" does not fit the weights')


def check_run_files(folder: str | Path) -> None:
    """Of a finished run or a checkpoint, whose run.json has been read."""
    check_adapter_files(folder)
    for name, keys in _JSON_KEYS.items():
        if Path(folder, name).exists() or name == "tokenizer_config.json":
            read_json(Path(folder, name), *keys)
    with reading(path := Path(folder, "chat_template.jinja")):  # without it, the run would be prompted in another form
        source = path.read_text(encoding="utf-8")
        if "{{" not in source:
            raise ValueError("it holds no template")
        plain = re.sub(r"(\{%[-+]?\s*(?:end)?)generation\b", r"\1with", source)  # transformers' own tag
        Environment(extensions=["jinja2.ext.loopcontrols"]).parse(plain)
