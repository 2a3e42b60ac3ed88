"""Check a fast engine against the plain one on a few tokens, on the user's own model and device."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from lora_ffn.data.example import IGNORE, Example
from lora_ffn.engine.base import Engine

# Relative error of the losses and of the gradient. In 16 bits two correct engines differ by their rounding.
TOLERANCES = {torch.float32: (1e-3, 1e-2), torch.float16: (2e-2, 0.15), torch.bfloat16: (5e-2, 0.35)}


def _examples(vocabulary: int) -> list[Example]:
    """Two rows that branch after a shared prefix. The second lies behind the first, where a leak would reach it."""
    rows = [[101, 127, 113, 139, 107, 151, 163, 109], [101, 127, 113, 173, 131, 149]]
    rows = [[token % vocabulary for token in row] for row in rows]
    return [Example(row, [IGNORE, IGNORE, *row[2:]]) for row in rows]


@contextmanager
def nonzero_updates(model: Any) -> Iterator[None]:
    """B starts at zero, which would hide the update and A's gradient. Everything is put back afterwards."""
    generator = torch.Generator().manual_seed(0)
    trainable = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
    gradients = [p.grad for _, p in trainable]
    zeros = [p for name, p in trainable if "lora_B" in name and not p.any()]
    try:
        for parameter in zeros:
            parameter.data.copy_(torch.randn(parameter.shape, generator=generator) * 0.01)
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        for parameter in zeros:
            parameter.data.zero_()
        for (_, parameter), gradient in zip(trainable, gradients, strict=True):
            parameter.grad = gradient


def measure(engine: Engine, training: bool) -> list[Tensor]:
    """The probe's losses without dropout, and for `training` its gradient."""
    examples = _examples(engine.layout.config.vocab_size)
    losses = engine.run(examples, 0.125 if training else None, training=False)
    gradients = [p.grad.flatten() for p in engine.trainable if training and p.grad is not None]
    return [losses, torch.cat(gradients)] if training else [losses]


def mismatch(measured: list[Tensor], expected: list[Tensor], dtype: torch.dtype) -> str | None:
    """What differs by more than rounding, if anything."""
    for name, got, want, tolerance in zip(("loss", "gradient"), measured, expected, TOLERANCES[dtype], strict=False):
        error = float((got - want).norm() / want.norm().clamp(min=1e-30))
        if not error <= tolerance:
            return f"its {name} is {error:.1%} off the stock model's"
    return None
