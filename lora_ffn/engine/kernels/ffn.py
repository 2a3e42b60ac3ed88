"""The gated feed-forward block as one autograd node, for any subset of adapted matrices."""

from itertools import batched, chain
from typing import Any

import torch
from torch import Tensor, nn

from lora_ffn.engine.kernels.gating import activation_name, gated, gated_backward
from lora_ffn.engine.kernels.pointwise import noise
from lora_ffn.engine.kernels.projection import Kept, Projection, is_projection
from lora_ffn.engine.patching import patched
from lora_ffn.model.layout import Ffn


def _matrices(ffn: Ffn) -> list[nn.Module]:
    """Gate, up and down, or the fused gate-and-up and down."""
    return [getattr(ffn.module, name) for name in dict.fromkeys([ffn.gate, ffn.up, ffn.down]) if name]


def fusable_activation(ffn: Ffn) -> str | None:
    """The name of the block's activation, if `fused_ffn` can stand in for the block."""
    fits = ffn.kind in ("gated", "fused") and all(map(is_projection, _matrices(ffn))) and _is_only_a_gate(ffn)
    return activation_name(ffn.act) if fits else None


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
            return torch.allclose(ffn.module.forward(x), expected)
    except (RuntimeError, TypeError, AttributeError):  # it has further weights or arguments
        return False


def _gate_and_up(outputs: list[Tensor]) -> tuple[Tensor, ...]:
    return outputs[0].chunk(2, dim=1) if len(outputs) == 1 else tuple(outputs)


class _GatedFfn(torch.autograd.Function):
    """y = down(act(gate(x)) ⊙ up(x)), with x and y [tokens, d_model].

    Of the four [tokens, d_ff] tensors only gate(x) and up(x) are kept. The other two cost one pass each to redo.
    """

    @staticmethod
    def forward(ctx: Any, matrices: list[Projection], activation: str, x: Tensor, *trainable: Tensor | None) -> Tensor:
        *in_projs, down = matrices
        outputs, kept = zip(*(matrix.forward(x) for matrix in in_projs), strict=True)
        gate, up = _gate_and_up(list(outputs))
        y, down_kept = down.forward(gated(gate, up, activation))
        ctx.matrices, ctx.activation = matrices, activation
        adapted = any(matrix.a is not None for matrix in in_projs)
        ctx.save_for_backward(x if adapted else None, gate, up, *chain(*kept, down_kept))
        return y

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, gate, up, *saved = ctx.saved_tensors
        *kept, down_kept = map(Kept._make, batched(saved, len(Kept._fields)))
        *in_projs, down = ctx.matrices
        hidden = None if down.a is None else gated(gate, up, ctx.activation)
        dhidden, *down_grads = down.backward(grads[0], hidden, down_kept, True)
        doutputs = gated_backward(dhidden, gate, up, ctx.activation)
        del hidden, dhidden
        dx, in_grads = None, []
        for matrix, dy, own in zip(in_projs, doutputs if kept[1:] else [torch.cat(doutputs, 1)], kept, strict=True):
            dx, *gradients = matrix.backward(dy, x, own, ctx.needs_input_grad[2], dx)
            in_grads += gradients
        return None, None, dx, *in_grads, *down_grads


def fused_ffn(ffn: Ffn, activation: str, x: Tensor, positions: Tensor | None = None) -> Tensor:
    """Stands in for a block with a `fusable_activation`. Given `positions`, the other tokens get zeros."""
    if not all(map(is_projection, _matrices(ffn))):  # other adapters are active than when that was checked
        return type(ffn.module).forward(ffn.module, x)
    matrices = [Projection.of(module) for module in _matrices(ffn)]
    trainable = [tensor for matrix in matrices for tensor in matrix.trainable]
    flat = x.flatten(0, -2)
    needed = flat if positions is None else flat.index_select(0, positions)
    y = _GatedFfn.apply(matrices, activation, needed, *trainable)
    return (y if positions is None else torch.zeros_like(flat).index_copy(0, positions, y)).view_as(x)
