"""A frozen linear map with an optional LoRA update, and its hand-written gradient."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lora_ffn.engine.kernels.frozen import FrozenWeight, frozen_weight, is_frozen_linear
from lora_ffn.engine.kernels.matmul import addmm, float32_mm, mm


def _adapters(module: Any) -> list[str]:
    """The names of the adapters that act in this layer at present."""
    if not isinstance(module, LoraLayer) or module.disable_adapters:
        return []
    return [name for name in module.active_adapters if name in module.lora_A]


def _dropout(module: Any, name: str) -> float:
    return getattr(module.lora_dropout[name], "p", 0.0)


def is_projection(module: Any) -> bool:
    """Whether `Projection` computes what `module` does at present. Sums of adapters and other variants are PEFT's."""
    if not isinstance(module, LoraLayer):
        return is_frozen_linear(module)
    names = _adapters(module)
    unusual = (
        module.lora_bias[name]
        or (name in module.lora_variant and (not module.use_dora[name] or _dropout(module, name)))
        for name in names
    )
    return is_frozen_linear(module.base_layer) and not (module.merged or len(names) > 1 or any(unusual))


class Kept(NamedTuple):
    """What a projection's backward pass needs beside x."""

    a: Tensor | None = None  # in the dtype of x
    b: Tensor | None = None  # likewise, and scaled
    xa: Tensor | None = None  # x Aᵀ
    survivors: Tensor | None = None  # of dropout
    y: Tensor | None = None  # for DoRA


@dataclass(frozen=True)
class Projection:
    """y = gain ⊙ (x Wᵀ + scale · (dropout(x) Aᵀ) Bᵀ) + bias

    x is [tokens, in], W [out, in], A [rank, in] and B [out, rank]. Only DoRA has a gain.
    The update is added inside the base product. Rounding x Wᵀ to 16 bits first would lose a small update.
    """

    weight: FrozenWeight
    bias: Tensor | None
    a: Tensor | None = None
    b: Tensor | None = None
    scale: float = 1.0
    dropout: float = 0.0
    gain: Tensor | None = None

    @classmethod
    def of(cls, module: Any) -> "Projection":
        base = getattr(module, "base_layer", module)
        weight = frozen_weight(base)
        if not (names := _adapters(module)):
            return cls(weight, base.bias)
        [name] = names
        a, b, scale = module.lora_A[name].weight, module.lora_B[name].weight, module.scaling[name]
        dropout = _dropout(module, name) if module.lora_dropout[name].training else 0.0
        gain = (
            module.lora_magnitude_vector[name].weight / _row_norms(weight, a, b * scale)
            if module.use_dora[name]
            else None
        )
        return cls(weight, base.bias, a, b, scale, dropout, gain)

    @property
    def trainable(self) -> tuple[Tensor | None, ...]:
        return self.a, self.b, self.gain

    def __call__(self, x: Tensor) -> Tensor:
        """y for x [..., in], recorded by autograd."""
        flat = x.reshape(-1, x.shape[-1])
        y = _Project.apply(self, flat, *self.trainable) if torch.is_grad_enabled() else self.forward(flat)[0]
        return y.view(*x.shape[:-1], y.shape[1])

    def factors(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """A, and B with its scale."""
        assert self.a is not None and self.b is not None
        return self.a.to(dtype), (self.b if self._scale == 1 else self.b * self._scale).to(dtype)

    def forward(self, x: Tensor) -> tuple[Tensor, Kept]:
        y = None if self.bias is None or self.gain is not None else self.bias.to(x.dtype).repeat(len(x), 1)
        if self.a is None or self.b is None:
            return self.weight.forward(x, y), Kept()
        survivors = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - self.dropout) if self.dropout else None
        a, b = self.factors(x.dtype)
        xa = mm(_masked(x, survivors), a.T)
        y = self.weight.forward(x, addmm(y, xa, b.T))
        if self.gain is None:
            return y, Kept(a, b, xa, survivors)
        y = y.mul_(self.gain) if self.bias is None else torch.addcmul(self.bias, y, self.gain).to(x.dtype)
        return y, Kept(a, b, xa, survivors, y)

    def backward(
        self, dy: Tensor, x: Tensor | None, kept: Kept, need_dx: bool, dx: Tensor | None = None
    ) -> tuple[Tensor | None, ...]:
        """The gradients of x (added onto `dx`) and of `trainable`. A frozen matrix does not need `x`."""
        a, b, xa, survivors, y = kept
        da = db = dgain = None
        if self.gain is not None and y is not None:
            unbiased = y if self.bias is None else y - self.bias
            dgain = (dy * unbiased).sum(0, dtype=self.gain.dtype).div_(self.gain.where(self.gain != 0, 1))
            dy = (dy * self.gain).to(dy.dtype)
        if xa is not None:
            assert x is not None and a is not None and b is not None
            dxa = mm(dy, b)
            da, db = float32_mm(dxa.T, _masked(x, survivors)), float32_mm(xa.T, dy).mul_(self._scale).T
            if need_dx and survivors is None:
                dx = addmm(dx, dxa, a)
            elif need_dx:
                update = _masked(mm(dxa, a), survivors)
                dx = update if dx is None else dx.add_(update)
        return self.weight.backward(dy, dx) if need_dx else None, da, db, dgain

    @property
    def _scale(self) -> float:
        return self.scale / (1 - self.dropout)


def _masked(x: Tensor, survivors: Tensor | None) -> Tensor:
    return x if survivors is None else x * survivors


@torch.no_grad()
def _row_norms(weight: FrozenWeight, a: Tensor, b: Tensor) -> Tensor:
    """Those of W + B A, which is never formed. DoRA takes them for constants."""
    w = weight.dense(a.dtype)
    cross = mm(w, a.to(w.dtype).T)
    own = torch.linalg.vector_norm(w, dim=1, dtype=torch.float32).square_()
    return own.add_(torch.linalg.vecdot(b, 2 * cross + b @ (a @ a.T))).sqrt_()


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, projection: Projection, x: Tensor, *trainable: Tensor | None) -> Tensor:
        y, kept = projection.forward(x)
        ctx.projection = projection
        ctx.save_for_backward(None if kept.xa is None else x, *kept)
        return y

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, *kept = ctx.saved_tensors
        return None, *ctx.projection.backward(grads[0], x, Kept(*kept), ctx.needs_input_grad[1])


def project(module: nn.Module, x: Tensor) -> Tensor:
    """Stands in for the forward pass of a frozen linear layer, or of PEFT's layer around one."""
    return Projection.of(module)(x) if is_projection(module) else recomputed(module, x)


def fixed_projection(module: nn.Module) -> Callable[[Tensor], Tensor]:
    """`project` with no gradient, for as long as nothing in `module` changes. It looks at the module only once."""

    @cache
    def found(dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
        if not is_projection(module):
            return partial(recomputed, module)
        if (projection := Projection.of(module)).a is None:
            return projection
        a, b = projection.factors(dtype)
        return replace(projection, a=a, b=b, scale=1.0, dropout=0.0)

    return lambda x: found(x.dtype)(x)


def recomputed(module: nn.Module, *arguments: Any, **options: Any) -> Any:
    """Stands in for the forward pass of one of PEFT's layers, and keeps only its input.

    It would keep float32 copies of its input and output, and for stacked experts the whole of W + B A.
    """
    if not torch.is_grad_enabled():
        return type(module).forward(module, *arguments, **options)
    return checkpoint(type(module).forward, module, *arguments, use_reentrant=False, **options)
