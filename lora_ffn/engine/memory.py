"""Estimate the peak memory of training, and size the passes to fit."""

from dataclasses import dataclass
from typing import Any

import torch

from lora_ffn.config.engine import EngineOptions
from lora_ffn.engine.attention.dispatch import has_fused_kernel
from lora_ffn.engine.attention.stacked import KEPT_SCORES
from lora_ffn.engine.base import Engine
from lora_ffn.engine.kernels.head import slice_width
from lora_ffn.errors import LoraFfnError
from lora_ffn.model.hardware import free_memory
from lora_ffn.model.layout import Layout, attention_widths, find_layout, layer_config
from lora_ffn.model.load import default_device

GIB = 2**30
RUNTIME = 600 * 2**20  # the interpreter and libraries on a CPU; the context and workspaces on a GPU
WEIGHT_BYTES = {"int8": 1, "nf4": 0.5 + 4 / 64}  # nf4 has at most a float32 scale for each 64
BYTES_PER_PARAMETER = 16  # trainable, in float32: the weight, its gradient and AdamW's two moments
SLACK = 1.15  # what the allocator holds beyond the live activations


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


def _activations(
    layout: Layout, tokens: int, dtype: torch.dtype, device: torch.device, checkpointing: bool, plain: bool = False
) -> int:
    """What the layers keep for the backward pass, plus the larger of one layer's and the head's working space."""
    config, size = layer_config(layout.config, 0), dtype.itemsize  # where layers differ, the first stands for all
    d_model, heads = config.hidden_size, config.num_attention_heads
    d_q, d_kv = attention_widths(layout.config, 0)
    d_ff = max(ffn.d_ff * (getattr(config, "num_experts_per_tok", 1) if ffn.experts > 1 else 1) for ffn in layout.ffns)
    if has_fused_kernel(device):  # it keeps query, key, value and output at full width
        attention = tokens * 4 * d_q
    else:
        keys = min(tokens, tokens // 2 + 192)  # what a query sees on average, and the padding of its stack
        attention = tokens * (d_q + 2 * d_kv) + heads * min(KEPT_SCORES, tokens * keys)
    norms = 2 if device.type == "cpu" else 3  # a GPU's kernel keeps its input beside the output that adapters keep
    layer = size * (tokens * (norms * d_model + 2 * d_ff) + attention)
    if plain or any(ffn.kind not in ("gated", "fused") for ffn in layout.ffns):
        layer *= 2  # autograd keeps every intermediate
    kept = layer + len(layout.layers) * tokens * d_model * size if checkpointing else len(layout.layers) * layer
    sliced = 8 * min(slice_width(device, tokens), config.vocab_size) + 16 * d_model
    logits = tokens * (14 * config.vocab_size if plain else sliced)
    return int(SLACK * (kept + max(logits, size * tokens * (4 * d_ff + 4 * d_model))))


def estimate_memory(
    model: Any,
    trainable: int,
    tokens: int,
    dtype: torch.dtype,
    *,
    quantized: str | None = None,
    checkpointing: bool = False,
    shards: int = 1,
    device: torch.device | None = None,
) -> MemoryEstimate:
    """The fast engine's peak for passes of `tokens` tokens. `model` has no adapters, and may be on the meta device."""
    layout = find_layout(model)
    in_layers = sum(p.numel() for layer in layout.layers for p in layer.parameters())
    outside = sum(p.numel() for p in model.parameters()) - in_layers
    # Only matrices are packed, so stacked experts stay as they are.
    packed = sum(p.numel() for layer in layout.layers for p in layer.parameters() if quantized and p.ndim == 2)
    layer_bytes = packed * WEIGHT_BYTES.get(quantized or "", 0) + (in_layers - packed) * dtype.itemsize
    # A sharded layer is gathered while it runs and the next is prefetched; a 4-bit matrix is unpacked for each product.
    whole = 2 * in_layers * dtype.itemsize / len(layout.layers) if shards > 1 or quantized == "nf4" else 0
    weights = int(outside * dtype.itemsize + layer_bytes / shards + whole)
    activations = _activations(layout, tokens, dtype, device or default_device(), checkpointing)
    return MemoryEstimate(weights, BYTES_PER_PARAMETER * trainable, activations)


def check_fits(
    model: Any,
    trainable: int,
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
        return estimate_memory(model, trainable, tokens, dtype, **options).total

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
    return _room(engine, training=True) - _activations(engine.layout, tokens, engine.dtype, engine.device, False)


def fit_passes(engine: Engine, longest: int, training: bool) -> EngineOptions:
    """The engine's options, with what the user left open chosen to fit the memory that the loaded model leaves."""
    options, device, dtype, room = engine.options, engine.device, engine.dtype, _room(engine, training)

    def fits(tokens: int, checkpointing: bool) -> bool:
        plain = engine.name == "plain"
        return _activations(engine.layout, tokens, dtype, device, checkpointing or not training, plain) <= room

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
