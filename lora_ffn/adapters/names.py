"""Translate an adapter between a multimodal model and its text part, whose layers have other names.

For some multimodal checkpoints `AutoModelForCausalLM` loads the text part alone, which saves memory. Servers load the
checkpoint's own class, and PEFT passes over keys that name no module there.
"""

import re
from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

import torch
import transformers
from peft import LoraConfig
from torch import Tensor, nn
from transformers import AutoConfig, PreTrainedModel

from lora_ffn.model.files import local_folder
from lora_ffn.model.layout import bare_model, decoder_layers

PEFT_PREFIX = "base_model.model."
ROWS = ".token_adapter.trainable_tokens_delta"  # the end of the key of an adapter's token rows
_TEXT_PART = re.compile(r"\b(?:language|text)_model\.")
_BESIDE_LAYERS = re.compile(rf"({re.escape(PEFT_PREFIX)})?(.+)(\.\w+{re.escape(ROWS)})")
_IN_LAYER = re.compile(rf"({re.escape(PEFT_PREFIX)})?(.+?)(\.\d+\..+)")


def whole_model(model: PreTrainedModel, name: str, revision: str | None) -> PreTrainedModel | None:
    """The checkpoint's own class on the meta device, if `model` is only its text part."""
    folder = local_folder(name, revision)
    if model.is_custom_code() or not (folder and (folder / "config.json").is_file()):
        return None
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    own = getattr(transformers, next(iter(config.architectures or ()), ""), None)
    if own is None or isinstance(model, own) or not isinstance(config, own.config_class):
        return None
    if type(config) is type(model.config) or type(config.get_text_config()) is not type(model.config):
        return None
    with torch.device("meta"):
        return own(config)


def renamed(weights: Mapping[str, Tensor], model: nn.Module) -> dict[str, Tensor]:
    """An adapter's weights under the names that they have on `model`."""
    layers = decoder_layers(bare_model(model))[0]
    return {_renamed(key, layers): weight for key, weight in weights.items()}


def _renamed(key: str, layers: str) -> str:
    for pattern, place in ((_IN_LAYER, layers), (_BESIDE_LAYERS, layers.rpartition(".")[0])):
        parts = pattern.fullmatch(key)
        if parts and _TEXT_PART.sub("", f"{parts[2]}.") == _TEXT_PART.sub("", f"{place}."):
            return f"{parts[1] or ''}{place}{parts[3]}"
    return key


def retargeted(config: LoraConfig, weights: Mapping[str, Tensor], model: nn.Module) -> LoraConfig:
    """`config`, made to pick on `model` the modules that `weights` are for, and none of a vision tower's."""
    config, layers = deepcopy(config), decoder_layers(model)[0]
    stems = {key.removeprefix(PEFT_PREFIX).partition(".lora_")[0] for key in renamed(weights, model) if ".lora_" in key}
    modules: dict[str, Any] = dict(model.named_modules())
    linear = [stem for stem in stems if isinstance(getattr(modules.get(stem), "weight", None), Tensor)]
    config.target_modules = short_names(linear, list(modules), [2])
    config.layers_to_transform = config.layers_pattern = None
    if config.target_parameters:
        endings = tuple(f".{_renamed(name, layers)}" for name in config.target_parameters)
        names = [name for name, _ in model.named_parameters()]
        stacked = [name for name in names if f".{name}".endswith(endings) and name.rpartition(".")[0] in stems]
        config.target_parameters = short_names(stacked, names, [2])
    return config


def short_names(paths: Sequence[str], names: Sequence[str], depths: Sequence[int]) -> list[str]:
    """The last few parts of `paths` if those match nothing else in `names`, or else the full paths."""
    for depth in depths:
        endings = {".".join(path.split(".")[-depth:]) for path in paths}
        if {name for name in names if ".".join(name.split(".")[-depth:]) in endings} == set(paths):
            return sorted(endings)
    return sorted(paths)
