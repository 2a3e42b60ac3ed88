"""What the neurons of each feed-forward block do on some examples, and how far adapters have moved its matrices."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from peft.utils.integrations import dequantize_module_weight
from torch import Tensor

from lora_ffn.adapters.attach import lora_layer
from lora_ffn.config.engine import EngineOptions
from lora_ffn.config.inspect import InspectConfig
from lora_ffn.data.example import Example
from lora_ffn.engine.select import open_engine
from lora_ffn.engine.tree import Tree
from lora_ffn.errors import LoraFfnError
from lora_ffn.model.layout import Ffn, bare_model, ffn_matrices, find_layout


@dataclass(frozen=True)
class Activity:
    """One block's neurons over all tokens. Shares run from 0 to 1."""

    zero: float
    near_zero: float
    """Includes the exact zeros."""
    never_fire: int
    """Neurons whose activation function had a positive input on no token."""
    top_mass: float
    """The busiest neurons' share of the summed magnitudes."""


class _Counter:
    """Running sums for one block. In a mixture, each expert has its own neurons and sees only its own tokens."""

    def __init__(self, ffn: Ffn, options: InspectConfig) -> None:
        self.ffn, self.options = ffn, options
        self.mass = torch.zeros(ffn.experts, ffn.d_ff, dtype=torch.float64)
        self.fired = torch.zeros(ffn.experts, ffn.d_ff, dtype=torch.bool)
        self.values = self.zeros = self.near_zeros = 0
        self.repeats = torch.ones(0)
        """How many examples hold each token of the present pass."""

    def attach(self, hooks: ExitStack) -> None:
        ffn = self.ffn
        if ffn.kind == "experts":
            hooks.enter_context(ffn.module.register_forward_pre_hook(self._experts))
            return
        first, down = getattr(ffn.module, ffn.gate or ffn.up), getattr(ffn.module, ffn.down)
        gates: list[Tensor] = []
        # Cloned, because an activation may work in place.
        hooks.enter_context(first.register_forward_hook(lambda _, __, out: gates.append(out[..., : ffn.d_ff].clone())))
        hooks.enter_context(down.register_forward_pre_hook(lambda _, x: self._add(0, gates.pop(), x[0], self.repeats)))

    def _experts(self, module: Any, inputs: tuple[Tensor, ...]) -> None:
        """Stacked experts have no modules to hook, so their first half is computed again."""
        x, routes = inputs[:2]
        for expert in routes.unique().tolist():
            routed = (routes == expert).any(dim=-1)
            both = x[routed] @ getattr(module, self.ffn.up)[expert].T
            gate, up = both.chunk(2, dim=-1)
            self._add(expert, gate, self.ffn.act(gate) * up, self.repeats[routed])

    def _add(self, expert: int, gate: Tensor, hidden: Tensor, repeats: Tensor) -> None:
        gate = gate.flatten(0, -2)
        self.fired[expert] |= (gate.amax(dim=0) > 0).cpu()
        size = (hidden.flatten(0, -2) if self.options.signal == "hidden" else self.ffn.act(gate)).float().abs()
        self.mass[expert] += (repeats @ size).cpu()
        # Counted in float32, which is exact for one token and several times faster than summing booleans.
        counts = torch.stack([size.clone().eq_(0).sum(1), size.lt_(self.options.near_zero).sum(1)])
        zeros, near_zeros = (counts.long() * repeats.long()).sum(1).tolist()
        self.values += int(repeats.sum()) * size.shape[1]
        self.zeros += zeros
        self.near_zeros += near_zeros

    def activity(self) -> Activity:
        busiest = self.mass.flatten().topk(max(1, round(self.options.top * self.mass.numel()))).values
        top_mass = float(busiest.sum() / self.mass.sum()) if self.mass.any() else 0.0
        return Activity(self.zeros / self.values, self.near_zeros / self.values, int((~self.fired).sum()), top_mass)


@torch.no_grad()
def measure_activity(model: Any, examples: Sequence[Example], options: InspectConfig) -> list[Activity]:
    """A result for each block of the model's layout. A shared token is computed once and counted for each example."""
    counters = [_Counter(ffn, options) for ffn in find_layout(model).ffns]
    for counter in counters:
        _check_experts(counter.ffn)
    longest = max(len(example.input_ids) for example in examples)
    engine = open_engine(model, EngineOptions(), longest=longest, training=False)

    def begin(tree: Tree) -> None:
        repeats = torch.from_numpy(tree.sources).bincount().float().to(engine.device)
        for counter in counters:
            counter.repeats = repeats

    with ExitStack() as hooks:
        for counter in counters:
            counter.attach(hooks)
        engine.visit(examples, begin)
    return [counter.activity() for counter in counters]


def _check_experts(ffn: Ffn) -> None:
    unusual = getattr(ffn.module, "is_transposed", False) or getattr(ffn.module, "has_bias", False)
    if ffn.kind == "experts" and (unusual or ffn.gate != ffn.up):
        raise LoraFfnError(
            f"inspect cannot look inside {type(ffn.module).__name__}: it knows experts in Mixtral's and Qwen's form, "
            "one stacked [gate; up] matrix with no bias."
        )


@torch.no_grad()
def update_sizes(model: Any, ffn: Ffn) -> dict[str, float]:
    """‖ΔW‖ / ‖W‖ in the Frobenius norm, by role, for the block's adapted matrices."""
    sizes: dict[str, float] = {}
    for matrix in ffn_matrices(ffn):
        if isinstance(layer := lora_layer(bare_model(model), matrix), LoraLayer):
            weights, updates = (whole.chunk(len(matrix.roles), dim=-2) for whole in _weight_and_update(layer))
            for role, weight, update in zip(matrix.roles, weights, updates, strict=True):
                sizes[role] = float(update.norm() / weight.norm())
    return sizes


def _weight_and_update(layer: Any) -> tuple[Tensor, Tensor]:
    """Both [..., d_out, d_in], in float32."""
    base, adapter = layer.get_base_layer(), layer.active_adapters[0]
    if hasattr(layer, "parameter_name"):
        return getattr(base, layer.parameter_name).float(), layer.get_delta_weight(adapter).float()
    weight = dequantize_module_weight(base).float()
    update = layer.lora_B[adapter].weight.float() @ layer.lora_A[adapter].weight.float() * layer.scaling[adapter]
    weight = (weight.T if layer.fan_in_fan_out else weight).to(update.device)
    if adapter in layer.lora_magnitude_vector:  # DoRA rescales each row of the sum
        direction = torch.nn.functional.normalize(weight + update, dim=1)
        update = layer.lora_magnitude_vector[adapter].weight[:, None] * direction - weight
    return weight, update
