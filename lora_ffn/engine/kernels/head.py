"""Log-probabilities of the labels and their gradient, a slice of the vocabulary at a time."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lora_ffn.engine.kernels.matmul import addmm, float32_mm
from lora_ffn.engine.kernels.projection import Projection
from lora_ffn.engine.kernels.softcap import soft_cap_, times_slope_
from lora_ffn.engine.kernels.token_rows import TokenRows
from lora_ffn.engine.transfer import upload
from lora_ffn.engine.tree import Tree


def slice_width(device: torch.device, positions: int) -> int:
    """The most logits of a position that exist at once. On a CPU they stay in the cache; a GPU wants few calls."""
    return 2048 if device.type == "cpu" else 2048 * max(1, 2**16 // positions)


@dataclass(frozen=True)
class Labels:
    """A tree's labels on the device. A node where examples branch has several; duplicates are one pair."""

    sorted_targets: np.ndarray  # `targets` on the host
    nodes: Tensor  # [positions] the nodes that predict something
    targets: Tensor  # [pairs] the target of each distinct (target, node), ascending
    positions: Tensor  # [pairs]
    pairs: Tensor  # [labels] each label's pair, example by example

    @classmethod
    def of(cls, tree: Tree, device: torch.device) -> "Labels":
        nodes, positions = np.unique(tree.sources, return_inverse=True)
        distinct, pairs = np.unique(tree.targets << 32 | positions, return_inverse=True)
        targets = distinct >> 32
        arrays = nodes, targets, distinct & 0xFFFFFFFF, pairs[np.argsort(tree.owners, kind="stable")]
        return cls(targets, *(upload(array, device) for array in arrays))


@dataclass(frozen=True)
class LogitRule:
    """What the family does to the head's output: a factor (Cohere, Granite), then a soft cap (Gemma)."""

    factor: float = 1.0
    cap: float | None = None

    def at(self, temperature: float) -> "LogitRule":
        """The rule that also divides the capped logits by `temperature`."""
        return LogitRule(self.factor / temperature, self.cap and self.cap / temperature)


def _rows_of(weight: Tensor, tokens: Tensor | slice, rows: TokenRows | None) -> Tensor:
    if rows is None or (isinstance(tokens, slice) and not any(tokens.start <= i < tokens.stop for i in rows.ids)):
        return weight[tokens]
    return rows.over(weight[tokens], tokens)


class _LogProbs(torch.autograd.Function):
    """log softmax(h Wᵀ)[target] for each pair, with h [positions, d_model].

    With g the gradient of a position's pairs, dh = Σ g · W[target] - (Σ g) · Σ_v p(v) · W[v]. The last sum does not
    depend on the loss, so the forward pass collects it, relative to the largest logit so far, and no logits outlive
    their slice. The targets' terms are left out of it and added in float32: for a well-learned label they cancel.

    A position's logits are shifted by its target's inside the product, so those that matter are rounded near zero.
    At their own size, 20 or so, bfloat16 has steps of an eighth, which would move each probability by several percent.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, head: Projection, labels: Labels, rule: LogitRule, rows: TokenRows | None
    ) -> Tensor:
        weight, width = head.weight.dense(hidden.dtype), slice_width(hidden.device, len(hidden))
        picked = torch.empty_like(labels.targets, dtype=torch.float32)
        largest = picked.new_full((len(hidden), 1), torch.finfo(picked.dtype).min)
        total, expected_weight = torch.zeros_like(largest), torch.zeros_like(hidden, dtype=picked.dtype)
        own = torch.linalg.vecdot(hidden[labels.positions], _rows_of(weight, labels.targets, rows))
        shift = own.new_empty(len(hidden)).scatter_reduce_(0, labels.positions, -own, "amin", include_self=False)[
            :, None
        ]
        for start in range(0, len(weight), width):
            tokens = slice(start, start + width)
            pairs = slice(*labels.sorted_targets.searchsorted([start, start + width]))
            part = _rows_of(weight, tokens, rows)
            logits = addmm(shift.repeat(1, len(part)), hidden, part.T)
            if head.bias is not None or rule != LogitRule() or logits.is_cpu:
                logits = logits.float()
            if rule.cap is not None:
                logits -= shift
            if head.bias is not None:
                logits += head.bias[tokens]
            if rule.factor != 1:
                logits *= rule.factor
            places = labels.positions[pairs], labels.targets[pairs] - start
            picked[pairs] = soft_cap_(logits, rule.cap)[places].float()
            before, largest = largest, torch.maximum(largest, logits.amax(1, keepdim=True))
            shrink = before.sub_(largest).exp_()
            # The largest is one of the logits, and the difference between two that are close is exact in any dtype.
            exp_logits = (logits.sub_(largest.to(logits.dtype)) if rule.cap is None else logits - largest).exp_()
            total.mul_(shrink).add_(exp_logits.sum(1, keepdim=True, dtype=total.dtype))
            if ctx.needs_input_grad[0]:
                times_slope_(exp_logits.index_put_(places, exp_logits.new_zeros(())), logits, rule.cap)
                expected_weight.mul_(shrink).add_(float32_mm(exp_logits.to(hidden.dtype), part))
        logprobs = picked - largest[labels.positions, 0] - total[labels.positions, 0].log()
        ctx.save_for_backward(weight, expected_weight.div_(total), logprobs, picked)
        ctx.labels, ctx.rule, ctx.rows = labels, rule, rows
        return logprobs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None, None, None]:
        weight, expected_weight, logprobs, picked = ctx.saved_tensors
        labels, grad = ctx.labels, grads[0] * ctx.rule.factor
        summed = grad.new_zeros(len(expected_weight)).index_add_(0, labels.positions, grad)
        target_grad = times_slope_(grad - summed[labels.positions] * logprobs.exp(), picked, ctx.rule.cap)
        dhidden = expected_weight * -summed[:, None]
        dhidden.index_add_(0, labels.positions, _rows_of(weight, labels.targets, ctx.rows) * target_grad[:, None])
        return dhidden.to(weight.dtype), None, None, None, None


def _for_rows(
    logprobs: Tensor, hidden: Tensor, head: Projection, labels: Labels, rule: LogitRule, rows: TokenRows
) -> Tensor:
    """Zeros, [pairs], whose gradient in the trainable rows is that of `logprobs`.

    With z the logits, d log p(target) = dz[target] - Σ_v p(v) · dz[v], and only those rows' z depend on them.
    """

    def logits(products: Tensor, tokens: Tensor) -> Tensor:
        scaled = (products if head.bias is None else products + head.bias[tokens]) * rule.factor
        return scaled if rule.cap is None else rule.cap * (scaled / rule.cap).tanh()

    states = hidden[labels.positions].float()
    targets = rows.over(head.weight.dense(hidden.dtype)[labels.targets].float(), labels.targets)
    own = logits(torch.linalg.vecdot(states, targets), labels.targets)
    each = logits(states @ rows.values.float().T, rows.tokens)
    term = own - torch.linalg.vecdot((each + (logprobs - own)[:, None]).exp().detach(), each)
    return term - term.detach()


def label_logprobs(
    hidden: Tensor, head: Projection, labels: Labels, rule: LogitRule, rows: TokenRows | None = None
) -> Tensor:
    """[labels] in float32, from the states of `labels.nodes`. `rows` replace some of the head's."""
    logprobs = _LogProbs.apply(hidden, head, labels, rule, rows)
    if rows and rows.values.requires_grad and torch.is_grad_enabled():
        logprobs = logprobs + _for_rows(logprobs, hidden.detach(), head, labels, rule, rows)
    return logprobs.index_select(0, labels.pairs)
