"""A frozen linear map with an optional LoRA update, and its hand-written gradient."""

from dataclasses import dataclass
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from lora_ffn.engine.kernels.frozen import FrozenWeight, frozen_weight, is_frozen_linear
from lora_ffn.engine.kernels.matmul import addmm, mm


def _adapters(module: Any) -> list[str]:
    """The names of the adapters that act in this layer at present."""
    if not isinstance(module, LoraLayer) or module.disable_adapters:
        return []
    return [name for name in module.active_adapters if name in module.lora_A]


def is_projection(module: Any) -> bool:
    """Whether `Projection` computes what `module` does at present. DoRA, dropout and sums of adapters are PEFT's."""
    if not isinstance(module, LoraLayer):
        return is_frozen_linear(module)
    names = _adapters(module)
    unusual = (
        name in module.lora_variant or module.lora_bias[name] or not isinstance(module.lora_dropout[name], nn.Identity)
        for name in names
    )
    return is_frozen_linear(module.base_layer) and not (module.merged or len(names) > 1 or any(unusual))


@dataclass(frozen=True)
class Projection:
    """y = x Wᵀ + bias + scale · (x Aᵀ) Bᵀ, with x [tokens, in], W [out, in], A [rank, in] and B [out, rank].

    The update is added inside the base product. Rounding x Wᵀ to 16 bits first would lose a small update.
    """

    weight: FrozenWeight
    bias: Tensor | None
    a: Tensor | None = None
    b: Tensor | None = None
    scale: float = 1.0

    @classmethod
    def of(cls, module: Any) -> "Projection":
        base = getattr(module, "base_layer", module)
        frozen = frozen_weight(base), base.bias
        if not (names := _adapters(module)):
            return cls(*frozen)
        [name] = names
        return cls(*frozen, module.lora_A[name].weight, module.lora_B[name].weight, module.scaling[name])

    def __call__(self, x: Tensor) -> Tensor:
        """y for x [..., in], recorded by autograd."""
        return _Project.apply(self, x.flatten(0, -2), self.a, self.b).unflatten(0, x.shape[:-1])

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """y, and the low-rank activations x Aᵀ that `backward` needs."""
        xa = y = None
        if self.bias is not None:
            y = self.bias.to(x.dtype).repeat(len(x), 1)
        if self.a is not None and self.b is not None:
            xa = mm(x, self.a.to(x.dtype).T)
            y = addmm(y, xa, (self.b * self.scale).to(x.dtype).T)
        return self.weight.forward(x, y), xa

    def backward(
        self, dy: Tensor, x: Tensor | None, xa: Tensor | None, need_dx: bool, dx: Tensor | None = None
    ) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        """The gradients of x (added onto `dx`), A and B. A frozen matrix needs neither `x` nor `xa`."""
        da = db = None
        if self.a is not None and self.b is not None:
            assert x is not None and xa is not None
            dxa = mm(dy, (self.b * self.scale).to(dy.dtype))
            da = mm(dxa.T, x).to(self.a.dtype)
            db = mm(xa.T, dy).T.to(self.b.dtype) * self.scale
            if need_dx:
                dx = addmm(dx, dxa, self.a.to(dy.dtype))
        return self.weight.backward(dy, dx) if need_dx else None, da, db


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, projection: Projection, x: Tensor, *adapter: Tensor | None) -> Tensor:
        y, xa = projection.forward(x)
        ctx.projection = projection
        ctx.save_for_backward(None if xa is None else x, xa)
        return y

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.projection.backward(grads[0], *ctx.saved_tensors, ctx.needs_input_grad[1])


def project(module: nn.Module, x: Tensor) -> Tensor:
    """Stands in for the forward pass of a frozen linear layer, or of PEFT's layer around one."""
    if not is_projection(module):
        return type(module).forward(module, x)
    return Projection.of(module)(x)
