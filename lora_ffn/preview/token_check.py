"""Training's check for special tokens that the base never learned, with as few of the weights as can settle it."""

from contextlib import suppress
from os.path import expanduser
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import GenerationConfig

from lora_ffn.errors import LoraFfnError
from lora_ffn.model.files import local_folder, weight_files
from lora_ffn.model.load import load_config, load_model
from lora_ffn.model.tokens import check_special_tokens, learned_special_tokens, twins
from lora_ffn.training.job import Job


def check_tokens(job: Job, model: Any = None) -> list[str]:
    """Refuse as training would. Returns a notice if that takes weights that do not load."""
    if model is None and _in_doubt(job):
        try:
            model = load_model(job.config, "cpu")
        except LoraFfnError as error:
            return [f"Not checked: whether the model knows the special tokens in the replies. {error}"]
    if model is not None:
        check_special_tokens(model, job.data.tokenizer, job.sample())
    return []


def _in_doubt(job: Job) -> bool:
    """A head that is on the disk settles it. Weights are downloaded only for a format that is not the model's own."""
    tokens = learned_special_tokens(job.data.tokenizer, job.sample())
    if not tokens:
        return False

    if heads := _heads(local_folder(job.config.model, job.config.revision), job.vocabulary.head):
        return any(twins(head, tokens) for head in heads)
    stop = job.chat.stop_ids[0]
    return bool(job.config.chat_template) or (stop in tokens and stop not in _declared_stops(job))


def _heads(folder: Path | None, rows: int) -> list[Tensor]:
    """The checkpoint's head, mapped from its file. Where it is tied or oddly named, each matrix with as many rows."""
    found: dict[str, Tensor] = {}
    with suppress(OSError, ValueError, KeyError, SafetensorError):  # loading the model would say what is wrong
        for path in weight_files(folder) if folder else ():
            with safe_open(path, "pt") as file:
                shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
                found |= {name: file.get_tensor(name) for name, shape in shapes.items() if shape[:-1] == [rows]}
    return [tensor for name, tensor in found.items() if name.endswith("lm_head.weight")] or list(found.values())


def _declared_stops(job: Job) -> list[int]:
    config = job.config
    try:
        stops = GenerationConfig.from_pretrained(expanduser(config.model), revision=config.revision).eos_token_id
    except (OSError, ValueError):
        stops = getattr(load_config(config).get_text_config(), "eos_token_id", None)
    return [stops] if isinstance(stops, int) else stops or []
