"""The gated feed-forward block as one autograd node, for any subset of adapted matrices."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lora_ffn.engine.kernels.pointwise import noise
from lora_ffn.engine.kernels.projection import Projection, is_projection
from lora_ffn.engine.patching import patched
from lora_ffn.model.layout import Ffn


def _matrices(ffn: Ffn) -> list[nn.Module]:
    """Gate, up and down, or the fused gate-and-up and down."""
    return [getattr(ffn.module, name) for name in dict.fromkeys([ffn.gate, ffn.up, ffn.down]) if name]


def is_fusable(ffn: Ffn) -> bool:
    return ffn.kind in ("gated", "fused") and all(map(is_projection, _matrices(ffn))) and _is_only_a_gate(ffn)


def _is_only_a_gate(ffn: Ffn) -> bool:
    """Whether the block's own forward pass does nothing between its matrices but act(gate) ⊙ up.

    The probe would miss dropout, and a clamp that its few tokens do not reach. So the block runs in training mode,
    with stand-ins for its matrices that give large values.
    """
    x, (gate, up) = noise(1, 4, ffn.d_model), 100 * noise(2, ffn.d_ff)
    weights = {ffn.gate: torch.cat([gate, up])} if ffn.kind == "fused" else {ffn.gate: gate, ffn.up: up}
    in_projs = [(ffn.module, str(name), lambda x, w=w: x[..., :1] * w) for name, w in weights.items()]
    modes = [(module, "training", True) for module in ffn.module.modules()]
    try:
        with patched([*in_projs, (ffn.module, ffn.down, lambda hidden: hidden), *modes]):
            expected = ffn.act(x[..., :1] * gate) * (x[..., :1] * up)
            return torch.allclose(ffn.module.forward(x), expected) and ffn.act(x) is not x  # we overwrite its output
    except (RuntimeError, TypeError, AttributeError):  # it has further weights or arguments
        return False


def _gate_and_up(outputs: list[Tensor]) -> tuple[Tensor, ...]:
    return outputs[0].chunk(2, dim=1) if len(outputs) == 1 else tuple(outputs)


class _GatedFfn(torch.autograd.Function):
    """y = down(act(gate(x)) ⊙ up(x)), with x and y [tokens, d_model].

    Of the four [tokens, d_ff] tensors only gate(x) and up(x) are kept. The other two cost one pass each to redo.
    """

    @staticmethod
    def forward(
        ctx: Any, matrices: list[Projection], act: Callable[[Tensor], Tensor], x: Tensor, *adapters: Tensor | None
    ) -> Tensor:
        *in_projs, down = matrices
        outputs, xas = zip(*(matrix.forward(x) for matrix in in_projs), strict=True)
        gate, up = _gate_and_up(list(outputs))
        y, down_xa = down.forward(act(gate).mul_(up))
        ctx.matrices, ctx.act = matrices, act
        ctx.save_for_backward(x if any(xa is not None for xa in xas) else None, gate, up, down_xa, *xas)
        return y

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, gate, up, down_xa, *xas = ctx.saved_tensors
        *in_projs, down = ctx.matrices
        with torch.enable_grad():  # the model's own activation supplies its derivative
            gate = gate.detach().requires_grad_()
            activated = ctx.act(gate)
        hidden = None if down_xa is None else activated * up
        dhidden, *down_grads = down.backward(grads[0], hidden, down_xa, True)
        [dgate] = torch.autograd.grad(activated, gate, dhidden)
        dgate, dup = dgate.mul_(up), dhidden.mul_(activated)
        doutputs = [torch.cat([dgate, dup], dim=1)] if len(in_projs) == 1 else [dgate, dup]
        dx, adapter_grads = None, []
        for matrix, dy, xa in zip(in_projs, doutputs, xas, strict=True):
            dx, da, db = matrix.backward(dy, x, xa, ctx.needs_input_grad[2], dx)
            adapter_grads += [da, db]
        return None, None, dx, *adapter_grads, *down_grads


def fused_ffn(ffn: Ffn, x: Tensor, positions: Tensor | None = None) -> Tensor:
    """Stands in for the forward pass of a block that `is_fusable`. Given `positions`, the other tokens get zeros."""
    if not all(map(is_projection, _matrices(ffn))):  # other adapters are active than when that was checked
        return type(ffn.module).forward(ffn.module, x)
    matrices = [Projection.of(module) for module in _matrices(ffn)]
    adapters = [factor for matrix in matrices for factor in (matrix.a, matrix.b)]
    flat = x.flatten(0, -2)
    y = _GatedFfn.apply(matrices, ffn.act, flat if positions is None else flat.index_select(0, positions), *adapters)
    return (y if positions is None else torch.zeros_like(flat).index_copy(0, positions, y)).view_as(x)
