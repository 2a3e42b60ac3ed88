"""RMSNorm and rotary embeddings in fewer passes over memory.

Families write these in many ways under the same names, so each is replaced only if it gives our numbers on a sample.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lora_ffn.engine.kernels.compiled import compilable, compiling


@compilable
def _normalize(x: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    x_f32 = x.float()
    inverse = torch.linalg.vector_norm(x_f32, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(eps).rsqrt_()
    return (x_f32 * inverse).mul_(weight).to(dtype), inverse


@compilable
def _normalize_backward(
    dy: Tensor, kept: Tensor, weight: Tensor, inverse: Tensor, invertible: bool, dtype: torch.dtype
) -> Tensor:
    unit, weighted = kept * (weight.reciprocal() if invertible else inverse), dy * weight
    along = torch.linalg.vecdot(weighted, unit).unsqueeze(-1).div_(-len(weight))
    return weighted.addcmul_(unit, along).mul_(inverse).to(dtype)


class _RmsNorm(torch.autograd.Function):
    """y = weight ⊙ x / sqrt(mean(x²) + eps) in float32, with a frozen weight.

    An adapter keeps y for its own gradient anyway. So where the weight is `invertible`, x is recovered instead of kept.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, invertible: bool, dtype: torch.dtype) -> Tensor:
        y, inverse = _normalize(x, weight, eps, dtype)
        ctx.save_for_backward(y if invertible else x, weight, inverse)
        ctx.invertible, ctx.dtype = invertible, x.dtype
        return y

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        kept, weight, inverse = ctx.saved_tensors
        return _normalize_backward(grads[0], kept, weight, inverse, ctx.invertible, ctx.dtype), None, None, None, None


def _rms_norm(x: Tensor, weight: Tensor, offset: int, eps: float, invertible: bool, dtype: torch.dtype) -> Tensor:
    if x.is_cuda and not offset and x.dtype == dtype:  # one fused kernel there, many passes on the CPU
        return nn.functional.rms_norm(x, weight.shape, weight.to(x.dtype), eps)
    flat, weight = x.flatten(0, -2), weight.float() + offset if offset else weight.float()
    if not torch.is_grad_enabled():
        return _normalize(flat, weight, eps, dtype)[0].view_as(x)
    return _RmsNorm.apply(flat, weight, eps, invertible, dtype).view_as(x)


def noise(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)), device="cpu")


def fast_norm(module: Any, dtype: torch.dtype | None = None) -> Callable[[Tensor], Tensor] | None:
    """A stand-in for the forward pass of `module`, if that is an RMSNorm scaled by weight or by 1 + weight.

    Its output has `dtype`, or else that of its input.
    """
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    frozen = [name for name, parameter in module.named_parameters() if not parameter.requires_grad]
    if not type(module).__name__.endswith("RMSNorm") or eps is None or frozen != ["weight"] or module.weight.ndim != 1:
        return None
    x, weight = noise(2, len(module.weight)), noise(len(module.weight))
    expected = torch.func.functional_call(module, {"weight": weight}, x)
    for offset in (0, 1):
        if torch.allclose(_rms_norm(x, weight, offset, eps, False, x.dtype), expected, atol=1e-5):
            whole = type(module.weight) is nn.Parameter  # a sharded weight cannot be read here
            floor = torch.finfo(module.weight.dtype).tiny ** 0.5  # below it y could underflow
            invertible = whole and bool((module.weight.float() + offset).abs().min() > floor)
            return lambda x: _rms_norm(x, module.weight, offset, eps, invertible, dtype or x.dtype)
    return None


@compilable
def _turn(x: Tensor, cos: Tensor, sin: Tensor, sign: int) -> Tensor:
    y = x * cos
    (x1, x2), (y1, y2), (sin1, sin2) = x.chunk(2, -1), y.chunk(2, -1), sin.chunk(2, -1)
    y1.addcmul_(x2, sin1 if sign > 0 else sin2, value=-sign)
    y2.addcmul_(x1, sin2 if sign > 0 else sin1, value=sign)
    return y


class _Rotate(torch.autograd.Function):
    """y = x ⊙ cos + [-x₂, x₁] ⊙ sin, where x₁ and x₂ are the halves of each head. The gradient turns back."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _turn(x, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _turn(grads[0], cos, sin, -1), None, None


def fast_rotary(stock: Callable[..., Any]) -> Callable[..., Any] | None:
    """A stand-in for a family's `apply_rotary_pos_emb`, if that rotates the halves of each head."""

    def rotate(*args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 4 or args[0].shape[2:] != args[2].shape[1:] or args[0].dtype != args[2].dtype:
            return stock(*args, **kwargs)
        if not torch.is_grad_enabled() and not compiling.on:  # decoding spends its time on calls, not on arithmetic
            return tuple(_turn(x, args[2][:, None], args[3][:, None], 1) for x in args[:2])
        rows, _, length, width = args[0].shape
        cos, sin = (x.expand(rows, length, width).reshape(-1, 1, width) for x in args[2:])
        turned = (_Rotate.apply(x.transpose(1, 2).flatten(0, 1), cos, sin) for x in args[:2])  # [tokens, heads, width]
        return tuple(x.unflatten(0, (rows, length)).transpose(1, 2) for x in turned)

    sample = noise(1, 2, 3, 8), noise(1, 1, 3, 8), noise(1, 3, 8), noise(1, 3, 8).flip(1)
    try:
        same = torch.allclose(torch.cat(stock(*sample), 1), torch.cat(rotate(*sample), 1), atol=1e-5)
    except (TypeError, RuntimeError, IndexError):  # another signature or other shapes
        return None
    return rotate if same else None
