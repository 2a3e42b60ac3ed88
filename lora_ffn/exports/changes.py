"""What an adapter changes in its base, found without holding the base's weights."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from lora_ffn.adapters.saved import read_lora
from lora_ffn.adapters.token_rows import embedding_and_head, embedding_and_head_names
from lora_ffn.config.model import ModelOptions
from lora_ffn.errors import LoraFfnError
from lora_ffn.loading.adapters import bare_name, load_adapter
from lora_ffn.model.load import empty_model


@dataclass(frozen=True)
class Changes:
    """Both are by the names of the bare model's parameters."""

    layers: dict[str, Any]
    """PEFT's layer, which can merge into a weight that is lent to it."""
    values: dict[str, Tensor]
    """The final float32 values of the rest: embeddings, the head, biases, and modules that were trained whole."""
    untied: bool
    """The base's head is its embedding matrix, and the adapter makes them differ."""


def adapter_changes(folder: str, base: ModelOptions, stored: Callable[[str], Tensor] | None = None) -> Changes:
    """`stored` gives a weight of the base. Without it, only the names in `values` mean anything."""
    model = empty_model(base)
    ends = [f"{name}.weight" for name in embedding_and_head_names(model)]
    embedding, head = embedding_and_head(model)
    tied = embedding.weight is head.weight
    whole = _needed_whole(model, read_lora(folder, model)[1], ends)
    _fill(model, whole, stored)
    adapted = load_adapter(model, folder).requires_grad_(False)

    layers = {
        f"{bare_name(path)}.{getattr(layer, 'parameter_name', 'weight')}": (path, layer)
        for path, layer in model.named_modules()
        if isinstance(layer, LoraLayer)
    }
    layers = {name: found for name, found in layers.items() if name not in whole}
    for path, layer in reversed(layers.values()):  # out of the way of the merge below. Those on experts are nested.
        model.set_submodule(path, layer.get_base_layer())
    if tied and ends[0] in whole:  # or an update of one would reach the other
        for module in model.get_output_embeddings().modules():
            if (weight := dict(module.named_parameters(recurse=False)).get("weight")) is not None:
                module.weight = nn.Parameter(weight.clone(), requires_grad=False)
    try:
        with warnings.catch_warnings(action="ignore"):
            state = adapted.merge_and_unload().state_dict()
    except RuntimeError as error:
        raise LoraFfnError(f"PEFT cannot merge the adapter in {folder}: {error}") from None
    values = {name: state[name].float() for name in sorted(whole)}
    untied = tied and ends[0] in values and not torch.equal(*(values[name] for name in ends))
    return Changes({name: layer for name, (_, layer) in layers.items()}, values, untied)


def _needed_whole(model: nn.Module, keys: Iterable[str], ends: list[str]) -> set[str]:
    """The weights that the adapter does more to than add a low-rank product."""
    names = set()
    for key in map(bare_name, keys):
        owner = key.partition(".lora_")[0].removesuffix(".trainable_tokens_delta")
        names.add(key)
        if key.endswith(("lora_B.bias", "trainable_tokens_delta")) or f"{owner}.weight" in ends:
            names |= {f"{owner}.weight", f"{owner}.bias"}
    return (names if names.isdisjoint(ends) else names.union(ends)) & model.state_dict().keys()


def _fill(model: nn.Module, whole: set[str], stored: Callable[[str], Tensor] | None) -> None:
    """Move a meta model to the CPU, where all but the `whole` weights are one zero, repeated."""
    made: dict[int, Tensor] = {}  # tied weights stay tied
    state = model.state_dict(keep_vars=True)
    for name, empty in state.items():
        if id(empty) not in made:
            if name in whole:
                value = stored(name).to(torch.float32, copy=True) if stored else torch.zeros(empty.shape)
            else:
                value = torch.zeros(()).expand(empty.shape)
            made[id(empty)] = nn.Parameter(value, requires_grad=False) if isinstance(empty, nn.Parameter) else value
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, made[id(empty)])
