"""What a caller from Python may pass in place of names: a loaded model, and rows."""

from dataclasses import replace
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from lora_ffn.data.sources import is_paths
from lora_ffn.errors import LoraFfnError
from lora_ffn.model.load import check_one_device
from lora_ffn.training.world import World


def split_arguments(
    model: Any, tokenizer: PreTrainedTokenizerBase | None, data: Any, eval_data: Any
) -> tuple[dict[str, Any], PreTrainedModel | None, Any, Any]:
    """The arguments that are options (names and paths), then the loaded model, the rows and the held-out rows."""
    loaded = _unwrapped(model, tokenizer) if isinstance(model, torch.nn.Module) else None
    options = {name: source for name, source in [("data", data), ("eval_data", eval_data)] if is_paths(source)}
    if model is not None:
        options["model"] = loaded.name_or_path if loaded else model
    return options, loaded, None if "data" in options else data, None if "eval_data" in options else eval_data


def place(world: World, loaded: PreTrainedModel | None) -> World:
    """A loaded model trains where it is."""
    if loaded is None:
        return world
    if world.size > 1 and loaded.device.type != world.device.type:
        raise LoraFfnError(f"The model is on {loaded.device}, and this process uses {world.device}. Move it there.")
    return replace(world, device=loaded.device)


def _unwrapped(model: torch.nn.Module, tokenizer: PreTrainedTokenizerBase | None) -> PreTrainedModel:
    """torch.compile's wrapper would enter the saved weights' names, and stock PEFT would then find none of them."""
    bare: PreTrainedModel = getattr(model, "_orig_mod", model)
    if any("_orig_mod" in name for name, _ in bare.named_modules()):
        raise LoraFfnError("Parts of this model are wrapped by torch.compile. Pass it as it was before compiling.")
    if not bare.name_or_path and tokenizer is None:
        raise LoraFfnError("This model was not loaded from a checkpoint, so pass its tokenizer as `tokenizer=`.")
    check_one_device(bare)
    return bare
