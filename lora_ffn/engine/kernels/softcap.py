"""Soft-capping, which Gemma applies to attention scores and to logits."""

from torch import Tensor


def soft_cap_(x: Tensor, cap: float | None) -> Tensor:
    """cap · tanh(x / cap), in place."""
    return x if cap is None else x.div_(cap).tanh_().mul_(cap)


def times_slope_(gradient: Tensor, capped: Tensor, cap: float | None) -> Tensor:
    """`gradient` times the cap's derivative, which follows from its value. In place."""
    return gradient if cap is None else gradient.mul_(capped.square().div_(-cap * cap).add_(1))
