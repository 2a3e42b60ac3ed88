"""Cross-entropy and its gradient, on labelled positions only and a slice of the vocabulary at a time."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lora_ffn.data.tree import Tree
from lora_ffn.engine.products import product
from lora_ffn.engine.projection import Projection
from lora_ffn.engine.softcap import soft_cap_, times_slope_
from lora_ffn.engine.transfer import upload


def slice_width(device: torch.device) -> int:
    """The most logits of a position that exist at once. On a CPU they stay in the cache."""
    return 2048 if device.type == "cpu" else 8192


@dataclass(frozen=True)
class Labels:
    """A tree's labels on the device. A node where examples branch has several; duplicates are one pair."""

    sorted_targets: np.ndarray  # `targets` on the host
    nodes: Tensor  # [rows] the nodes that predict something
    counts: Tensor  # [rows] how many labels each has
    targets: Tensor  # [pairs] the target of each distinct (target, node), ascending
    rows: Tensor  # [pairs]
    shares: Tensor  # [pairs] the pair's share of its row's labels
    pairs: Tensor  # [labels] each label's pair
    owners: Tensor  # [labels] each label's example

    @classmethod
    def of(cls, tree: Tree, device: torch.device) -> "Labels":
        nodes, rows, counts = np.unique(tree.sources, return_inverse=True, return_counts=True)
        distinct, pairs, repeats = np.unique(tree.targets << 32 | rows, return_inverse=True, return_counts=True)
        targets, rows = distinct >> 32, distinct & 0xFFFFFFFF
        shares = (repeats / counts[rows]).astype(np.float32)
        arrays = nodes, counts, targets, rows, shares, pairs, tree.owners
        return cls(targets, *(upload(array, device) for array in arrays))


@dataclass(frozen=True)
class LogitRule:
    """What the family does to the head's output: a factor (Cohere, Granite), then a soft cap (Gemma)."""

    factor: float = 1.0
    cap: float | None = None


@torch.no_grad()
def cross_entropy(
    hidden: Tensor, head: Projection, labels: Labels, rule: LogitRule, scale: float | None
) -> tuple[Tensor, Tensor | None]:
    """Each label's loss, and the gradient of `scale` times their sum with respect to `hidden` [rows, d_model].

    A row's gradient is count · (softmax(logits) - its targets' shares) W. Its sums run over the slices, relative to the
    largest logit so far, so no logits outlive their slice. The targets' terms are left out and added last in float32:
    for a well-learned label they nearly cancel.
    """
    factor, cap = rule.factor, rule.cap
    weight, width = head.weight(hidden.dtype), slice_width(hidden.device)
    picked = torch.empty_like(labels.shares)
    largest = picked.new_full((len(hidden), 1), torch.finfo(picked.dtype).min)
    total, direction = torch.zeros_like(largest), torch.zeros_like(hidden, dtype=picked.dtype)
    for start in range(0, len(weight), width):
        tokens, pairs = slice(start, start + width), slice(*labels.sorted_targets.searchsorted([start, start + width]))
        logits = product(hidden, weight[tokens].T).float()
        if head.bias is not None:
            logits += head.bias[tokens]
        if factor != 1:
            logits *= factor
        soft_cap_(logits, cap)
        places = labels.rows[pairs], labels.targets[pairs] - start
        picked[pairs] = logits[places]
        before, largest = largest, torch.maximum(largest, logits.amax(1, keepdim=True))
        shrink, odds = before.sub_(largest).exp_(), (logits.sub_(largest) if cap is None else logits - largest).exp_()
        total.mul_(shrink).add_(odds.sum(1, keepdim=True))
        if scale is not None:
            times_slope_(odds.index_put_(places, odds.new_zeros(())), logits, cap)
            direction.mul_(shrink).add_(product(odds.to(hidden.dtype), weight[tokens]))
    losses = largest[labels.rows, 0] - picked + total[labels.rows, 0].log()
    if scale is None:
        return losses[labels.pairs], None
    misses = times_slope_(losses.neg().exp_() - labels.shares, picked, cap)
    direction.div_(total).index_add_(0, labels.rows, weight[labels.targets] * misses[:, None])
    return losses[labels.pairs], direction.mul_(labels.counts[:, None] * (scale * factor)).to(hidden.dtype)
