"""Put any saved PEFT LoRA adapter on a model, for inference. Training continues fewer kinds: see adapters/saved.py."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from peft import PeftModel, get_peft_model, set_peft_model_state_dict
from torch import Tensor

from lora_ffn.adapters.names import PEFT_PREFIX
from lora_ffn.adapters.saved import read_lora
from lora_ffn.adapters.token_rows import embedding_and_head_names, grow, tokens_of
from lora_ffn.errors import LoraFfnError
from lora_ffn.model.layout import bare_model
from lora_ffn.model.nf4 import keep_trainable, without_unused_bitsandbytes
from lora_ffn.model.tokens import vocabulary_of
from lora_ffn.runs.record import WEIGHTS

_WRAPPERS = ("base_layer", "token_adapter", "original_module")


def bare_name(key: str) -> str:
    """A key of PEFT's without the wrappers that it puts around a module."""
    return ".".join(part for part in key.removeprefix(PEFT_PREFIX).split(".") if part not in _WRAPPERS)


def resize_for(model: Any, config: Any, weights: Mapping[str, Tensor]) -> None:
    """Give a bare model the vocabulary of an adapter that holds its own embeddings, or rows for new tokens."""
    names = {f"{name}.weight" for name in embedding_and_head_names(model)}
    shape = model.get_input_embeddings().weight.shape
    saved = next((weight.shape for key, weight in weights.items() if bare_name(key) in names), shape)
    if saved[0] != shape[0] and saved[1:] == shape[1:]:
        model.resize_token_embeddings(saved[0], mean_resizing=False)
    grow(model, tokens_of(config))


def load_adapter(model: Any, folder: str, name: str = "default", *, shared: bool = False) -> PeftModel:
    """Add the adapter to a bare model or a `PeftModel`. It may not overwrite the weights of a `shared` base."""
    config, weights = read_lora(folder, bare_model(model))
    # With resized embeddings, PEFT saves those that were trained whole a second time, under a name that it never reads.
    weights = {key: weight for key, weight in weights.items() if ".modules_to_save." not in key}
    config.base_model_name_or_path = config.revision = None
    config.lora_dropout, config.inference_mode, config.init_lora_weights = 0.0, False, True
    if not shared:
        resize_for(model, config, weights)
    elif max(tokens_of(config), default=0) >= vocabulary_of(model).embedding:
        raise _needs_own_base(folder, "adds tokens")
    keep_trainable(model)
    try:
        with without_unused_bitsandbytes(), warnings.catch_warnings(action="ignore"):  # they advise on training
            if isinstance(model, PeftModel):
                model.add_adapter(name, config)
            else:
                model = get_peft_model(model, config, name)
            if shared:
                _check_leaves_base(model, weights, folder)
            report = set_peft_model_state_dict(model, weights, name)
    except (ValueError, RuntimeError, KeyError) as error:
        raise _misfit(folder, " ".join(str(error).split())[:300].rstrip(".")) from None
    if report.unexpected_keys:
        raise _misfit(folder, f"the model has no place for {bare_name(report.unexpected_keys[0])}")
    if missing := [key for key in report.missing_keys if ".lora_" in key and name in key.split(".")]:
        raise _misfit(folder, f"{WEIGHTS} lacks {bare_name(missing[0])}")
    return model.eval()


def _check_leaves_base(model: PeftModel, weights: Mapping[str, Tensor], folder: str) -> None:
    """PEFT saves trained biases and resized embeddings under the base's own names."""
    held = model.state_dict()
    for key in sorted(weights.keys() & held.keys()):
        if not torch.equal(held[key], weights[key].to(held[key])):
            raise _needs_own_base(folder, f"replaces the base's {bare_name(key)}")


def _needs_own_base(folder: str, reason: str) -> LoraFfnError:
    return LoraFfnError(
        f"The adapter in {folder} {reason}, so it needs a base of its own. Use it alone, by the name of its folder."
    )


def _misfit(folder: str, reason: str) -> LoraFfnError:
    return LoraFfnError(f"The adapter in {folder} does not fit this model: {reason}. Check --model.")
