"""Estimate the peak memory of training, and size the passes to fit."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from lora_ffn.config.engine import EngineOptions
from lora_ffn.engine.activations import Activations
from lora_ffn.engine.base import Engine
from lora_ffn.errors import LoraFfnError
from lora_ffn.model.hardware import free_memory
from lora_ffn.model.layout import find_layout
from lora_ffn.model.load import default_device
from lora_ffn.model.matrices import Matrix

GIB = 2**30
RUNTIME = 600 * 2**20  # the interpreter and libraries on a CPU; the context and workspaces on a GPU
WEIGHT_BYTES = {"int8": 1, "nf4": 0.5 + 4 / 64}  # nf4 has at most a float32 scale for each 64
BYTES_PER_PARAMETER = 16  # trainable, in float32: the weight, its gradient and AdamW's two moments


@dataclass(frozen=True)
class MemoryEstimate:
    """Bytes on one device at the peak of a training step."""

    weights: int
    optimizer: int
    activations: int
    runtime: int = RUNTIME

    @property
    def total(self) -> int:
        return self.weights + self.optimizer + self.activations + self.runtime


class Adapters(NamedTuple):
    """What matters to memory about the adapters that a model will get."""

    targets: Sequence[Matrix] = ()
    stored: int = 0
    dora: bool = False
    dropout: bool = False


def estimate_memory(
    model: Any,
    adapters: Adapters,
    tokens: int,
    dtype: torch.dtype,
    *,
    quantized: str | None = None,
    checkpointing: bool = False,
    shards: int = 1,
    device: torch.device | None = None,
) -> MemoryEstimate:
    """The fast engine's peak for a row of `tokens` tokens. `model` has no adapters, and may be on the meta device."""
    layout = find_layout(model)
    in_layers = sum(p.numel() for layer in layout.layers for p in layer.parameters())
    outside = sum(p.numel() for p in model.parameters()) - in_layers
    # Only matrices are packed, so stacked experts stay as they are.
    packed = sum(p.numel() for layer in layout.layers for p in layer.parameters() if quantized and p.ndim == 2)
    layer_bytes = packed * WEIGHT_BYTES.get(quantized or "", 0) + (in_layers - packed) * dtype.itemsize
    # A sharded layer is gathered while it runs and the next is prefetched; a 4-bit matrix is unpacked for each product.
    whole = 2 * in_layers * dtype.itemsize / len(layout.layers) if shards > 1 or quantized == "nf4" else 0
    weights = int(outside * dtype.itemsize + layer_bytes / shards + whole)
    activations = Activations(
        layout, adapters.targets, dtype, device or default_device(), adapters.dora, adapters.dropout, one_row=True
    )
    return MemoryEstimate(weights, BYTES_PER_PARAMETER * adapters.stored, activations.peak(tokens, checkpointing))


def check_fits(
    model: Any,
    adapters: Adapters,
    longest: int,
    dtype: torch.dtype,
    device: torch.device,
    *,
    quantized: str | None,
    shards: int = 1,
) -> None:
    """Refuse, before any weights load, a model that cannot train even one row at a time with checkpointing."""
    free = free_memory(device)

    def need(
        tokens: int = longest, dtype: torch.dtype = dtype, quantized: str | None = quantized, shards: int = shards
    ) -> int:
        options: dict[str, Any] = {"quantized": quantized, "checkpointing": True, "shards": shards, "device": device}
        return estimate_memory(model, adapters, tokens, dtype, **options).total

    if need() <= free:
        return
    shorter = next((n for n in (2**k for k in range(17, 6, -1)) if n < longest and need(tokens=n) <= free), longest)
    devices = next((n for n in (2, 4, 8, 16, 32, 64) if n > shards and need(shards=n) <= free), shards)
    remedies = {
        "--dtype bfloat16": need(dtype=torch.bfloat16),
        "--quantize int8": need(quantized="int8"),
        "--quantize nf4": need(quantized="nf4"),
        "--dtype bfloat16 --quantize nf4": need(dtype=torch.bfloat16, quantized="nf4")
        if dtype.itemsize > 2
        else need(),
        f"--max-length {shorter}": need(tokens=shorter),
        f"sharding it over {devices} such devices": need(shards=devices),
    }
    fitting = [f"{remedy} ({size / GIB:.1f} GiB)" for remedy, size in remedies.items() if size <= free]
    advice = f"It would fit with {', or '.join(fitting)}." if fitting else "Choose a smaller model."
    raise LoraFfnError(
        f"Training this model on rows of {longest:,} tokens needs about {need() / GIB:.1f} GiB, "
        f"and {device} has {free / GIB:.1f} GiB free. {advice}"
    )


def _room(engine: Engine, training: bool) -> float:
    return 0.85 * free_memory(engine.device) - (12 * sum(p.numel() for p in engine.trainable) if training else 0)


def spare_memory(engine: Engine, longest: int) -> float:
    """The bytes that the largest pass would leave free without checkpointing."""
    tokens = max(longest, engine.options.micro_batch_tokens or 0)
    return _room(engine, training=True) - Activations.of(engine.model, engine.layout, False).peak(tokens, False)


def fit_passes(engine: Engine, longest: int, training: bool) -> EngineOptions:
    """The engine's options, with what the user left open chosen to fit the memory that the loaded model leaves."""
    options, device, room = engine.options, engine.device, _room(engine, training)
    activations = Activations.of(engine.model, engine.layout, plain=engine.name == "plain")

    def fits(tokens: int, checkpointing: bool) -> bool:
        return activations.peak(tokens, checkpointing or not training) <= room

    def most(checkpointing: bool) -> int:
        """A power of two, so that a small change in free memory seldom changes the split, and with it the rounding."""
        return next((2**k for k in range(24, 6, -1) if fits(2**k, checkpointing)), 0)

    switch, ceiling = options.activation_checkpointing, 2 ** (12 if device.type == "cpu" else 14)
    kept = most(False) if options.checkpoint_above is None else options.checkpoint_above
    if options.checkpoint_above is None and fits(longest, False):
        kept = max(kept, longest, options.micro_batch_tokens or 0)
    size = most(switch == "on" or (switch == "auto" and longest > kept))
    return options.replace(
        micro_batch_tokens=options.micro_batch_tokens or min(ceiling, max(size, 128)),
        checkpoint_above=min(kept, max(ceiling, longest, options.micro_batch_tokens or 0)),
    )
