"""Muon in whitened coordinates. With M a factor's Nesterov momentum, and polar(M) = U Vᵀ from its SVD:

    ΔB = -lr · 0.25 √d_out · g · c · Q polar(Q M)
    ΔA = -lr · 1.2 · scale √rank · polar(M Pᵀ) P

P whitens the matrix's input, and the diagonal Q the gradient of its output. c keeps the norm that the polar factor had,
and g is the root mean square of the frozen output. The entries of B / g move by 0.25 · lr a step, which is about usual
for AdamW. Either line then changes the matrix's output by a share of g that depends on lr · scale √rank alone: not on
the widths, and not on the size of the inputs or the outputs. Each half of a fused gate and up has its own ΔB.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lora_ffn.config.train import OptimizerOptions
from lora_ffn.data.example import Example
from lora_ffn.engine.base import Engine
from lora_ffn.optimizers.adamw import adamw_groups
from lora_ffn.optimizers.calibration import calibrate
from lora_ffn.optimizers.pairs import LoraPair
from lora_ffn.optimizers.whitening import Whitening, output_scales

MOMENTUM = 0.7
MOST_ADAMW_LR = 1e-3  # beside matrices that take Muon, whose rate can be far higher than is safe for AdamW
A_STEP, B_STEP = 1.2, 0.25
# Odd quintics in the singular values. Muon's own raises the small ones quickly, and the second settles them all at 1.
NEWTON_SCHULZ = [(3.4445, -4.775, 2.0315)] * 4 + [(1.875, -1.25, 0.375)] * 2


def polar(rows: Tensor) -> Tensor:
    """U Vᵀ of each [rank, width] matrix. Singular values under 0.5% of the whole are raised only part way.

    The iteration runs on the small Gram matrices, in one batch: torch's own takes one whole matrix at a time.
    """
    exact = rows if rows.is_mps else rows.double()  # a caller may allow TF32 for float32, in which this would explode
    gram, identity = exact @ exact.mT, torch.eye(rows.shape[1], dtype=exact.dtype, device=rows.device)
    trace = (gram * identity).sum((1, 2), keepdim=True).clamp(min=1e-36)
    product, gram = identity * trace.rsqrt(), gram / trace
    for a, b, c in NEWTON_SCHULZ:
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c).add_(identity, alpha=a)
        product, gram = factor @ product, factor @ gram @ factor
    return torch.bmm(product, exact, out=torch.empty_like(exact)).to(rows.dtype)  # laid out in memory as `rows` is


class Muon(torch.optim.AdamW):
    """Call `calibrate` before the first step. Stacked experts and DoRA's magnitudes take AdamW.

    Pairs of one shape are updated as a batch, whose state is kept under the first pair's parameters.
    """

    def __init__(self, pairs: dict[str, LoraPair], options: OptimizerOptions) -> None:
        batches: dict[Any, list[LoraPair]] = defaultdict(list)
        # Stacked experts are not called one by one, so they cannot be measured.
        experts = {name: pair for name, pair in pairs.items() if hasattr(pair.layer, "parameter_name")}
        own = {name: replace(pair, magnitude=None) for name, pair in pairs.items() if name not in experts}
        for pair in own.values():
            batches[pair.a.shape, pair.b.shape, pair.scale, pair.parts].append(pair)
        self.batches = list(batches.values())
        lr, others = options.lr or 1, adamw_groups(experts, options)
        others[1]["params"] += [pair.magnitude for pair in pairs.values() if pair.magnitude is not None]
        for group in others if own else ():
            group["lr_multiple"] = group.get("lr_multiple", 1) * min(1, MOST_ADAMW_LR / lr)
            group["lr"] = lr * group["lr_multiple"]
        super().__init__(adamw_groups(own, options) + others, lr, weight_decay=options.weight_decay, fused=True)

    @torch.no_grad()
    def calibrate(self, engine: Engine, examples: Iterable[Example]) -> None:
        """Measure P and g on the first of `examples`, once. An A whose B is still zero becomes A P."""
        if not self.batches or self.state:
            return
        measured = calibrate(engine, [pair.layer for batch in self.batches for pair in batch], examples)
        for batch in self.batches:
            whitenings, gains = zip(*(next(measured) for _ in batch), strict=True)
            whitening = Whitening(*map(torch.stack, zip(*whitenings, strict=True)))
            a, b = torch.stack([pair.a for pair in batch]), torch.stack([pair.b for pair in batch])
            start = a.where(b.any(dim=(1, 2), keepdim=True), whitening.weights(a))
            torch._foreach_copy_([pair.a for pair in batch], start.unbind())
            variances = b.new_zeros(len(b), batch[0].parts, b.shape[1] // batch[0].parts, 1)
            outputs = {"gain": torch.stack(gains)[:, None, None], "variances": variances}
            own = whitening._asdict(), outputs
            for parameter, like, state in zip((batch[0].a, batch[0].b), (a, b), own, strict=True):
                # AdamW expects a "step" in any state that it loads.
                self.state[parameter] = state | {"momentum": torch.zeros_like(like), "step": a.new_zeros(())}

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        """Uses up the gradients."""
        for batch in self.batches:
            a, b = list[Tensor](pair.a for pair in batch), list[Tensor](pair.b for pair in batch)
            of_a, of_b = self.state[a[0]], self.state[b[0]]
            if not of_a:
                raise RuntimeError("Muon needs `calibrate(engine, examples)` before its first step.")
            whitening = Whitening(*(of_a[name] for name in Whitening._fields))
            da = whitening.weights(polar(whitening.gradient(_nesterov(of_a["momentum"], _taken_gradients(a)))))
            db = _direction_of_b(of_b, _taken_gradients(b))
            sizes = A_STEP * batch[0].scale * len(a[0]) ** 0.5, B_STEP * (len(b[0]) / batch[0].parts) ** 0.5
            for group, parameters, steps, size in zip(self.param_groups[:2], (a, b), (da, db), sizes, strict=True):
                if group["weight_decay"]:
                    torch._foreach_mul_(parameters, 1 - group["lr"] * group["weight_decay"])
                torch._foreach_add_(parameters, steps.mul_(-group["lr"] * size).unbind())  # `alpha` can overflow
        super().step()


def _direction_of_b(state: dict[str, Tensor], gradient: Tensor) -> Tensor:
    """g · c · Q polar(Q M), for each part of each B's rows."""
    variances = state["variances"].flatten(0, 1)
    parts = *variances.shape[:2], -1
    scales = output_scales(variances, gradient.view(parts))
    direction = polar(_nesterov(state["momentum"], gradient).view(parts).mul_(scales).mT).mT
    rows = direction.norm(dim=2, keepdim=True)
    scales *= rows.norm(dim=1, keepdim=True) / (rows * scales).norm(dim=1, keepdim=True).clamp(min=1e-30)
    return direction.mul_(scales).reshape(gradient.shape).mul_(state["gain"])


def _taken_gradients(parameters: list[Tensor]) -> Tensor:
    """Takes them away, so that AdamW passes over these parameters."""
    gradient = torch.stack([torch.zeros_like(p) if p.grad is None else p.grad for p in parameters])
    for parameter in parameters:
        parameter.grad = None
    return gradient


def _nesterov(momentum: Tensor, gradient: Tensor) -> Tensor:
    """Updates `momentum`, and overwrites `gradient`."""
    return gradient.add_(torch.add(gradient, momentum, alpha=MOMENTUM, out=momentum), alpha=MOMENTUM)
