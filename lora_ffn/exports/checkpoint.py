"""A base checkpoint's files, fetched if need be."""

from functools import partial
from pathlib import Path

from transformers.utils import cached_file

from lora_ffn.config.model import ModelOptions
from lora_ffn.errors import LoraFfnError
from lora_ffn.model.files import SAFETENSORS, Checkpoint, shards


def base_file(base: ModelOptions, name: str) -> Path | None:
    """A file of the checkpoint, downloaded if need be."""
    found = cached_file(
        base.model,
        name,
        revision=base.revision,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )
    return Path(found) if found else None


def fetch_checkpoint(base: ModelOptions) -> Checkpoint:
    if not (paths := shards(partial(base_file, base))):
        raise LoraFfnError(
            f"{base.model} lacks {SAFETENSORS} or one of its shards, and merging reads safetensors only. Load the base "
            "with transformers, save it with save_pretrained, and pass that folder as --model."
        )
    return Checkpoint(paths)
