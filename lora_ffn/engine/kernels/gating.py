"""act(gate) ⊙ up and its gradient: SwiGLU, GeGLU or ReGLU, whichever the model has."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from lora_ffn.engine.kernels.compiled import compilable

_ATEN = torch.ops.aten
# Each function, and its derivative at x times a gradient.
ACTIVATIONS: dict[str, tuple[Callable[[Tensor], Tensor], Callable[[Tensor, Tensor], Tensor]]] = {
    "silu": (nn.functional.silu, _ATEN.silu_backward),
    "gelu": (nn.functional.gelu, _ATEN.gelu_backward),
    "gelu_tanh": (
        lambda x: nn.functional.gelu(x, approximate="tanh"),
        lambda gradient, x: _ATEN.gelu_backward(gradient, x, approximate="tanh"),
    ),
    "relu": (torch.relu, lambda gradient, x: _ATEN.threshold_backward(gradient, x, 0)),
}


def activation_name(act: Callable[[Tensor], Tensor]) -> str | None:
    """Which of `ACTIVATIONS` gives the same values, if any."""
    x = torch.linspace(-6, 6, 101, device="cpu").sinh()
    same = (name for name, (ours, _) in ACTIVATIONS.items() if torch.allclose(ours(x), act(x.clone()), atol=1e-6))
    return None if isinstance(act, nn.Module) and act.state_dict() else next(same, None)


@compilable
def gated(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    return ACTIVATIONS[activation][0](gate).mul_(up)


@compilable
def gated_backward(dhidden: Tensor, gate: Tensor, up: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    """The gradients of gate and up."""
    act, times_slope = ACTIVATIONS[activation]
    return times_slope(dhidden, gate).mul_(up), act(gate).mul_(dhidden)
