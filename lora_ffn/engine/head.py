"""Cross-entropy and its gradient from hidden states, on labelled positions only and a chunk of logits at a time."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lora_ffn.data.tree import Tree
from lora_ffn.engine.products import in_slices, products
from lora_ffn.engine.projection import Projection
from lora_ffn.engine.transfer import upload


def chunk_rows(device: torch.device) -> int:
    """The most positions whose logits exist at once."""
    return 256 if device.type == "cpu" else 1024


@dataclass(frozen=True)
class Labels:
    """A tree's labels on the device. A node where examples branch has several; duplicates are one pair."""

    chunks: list[tuple[slice, slice]]  # rows and their pairs
    nodes: Tensor  # [rows] the nodes that predict something
    counts: Tensor  # [rows] how many labels each has
    rows: Tensor  # [pairs] the row of each distinct (node, target), ascending
    targets: Tensor  # [pairs]
    shares: Tensor  # [pairs] the pair's share of its row's labels
    pairs: Tensor  # [labels] each label's pair
    owners: Tensor  # [labels] each label's example

    @classmethod
    def of(cls, tree: Tree, device: torch.device) -> "Labels":
        nodes, rows, counts = np.unique(tree.sources, return_inverse=True, return_counts=True)
        distinct, pairs, repeats = np.unique(rows << 32 | tree.targets, return_inverse=True, return_counts=True)
        rows, targets = distinct >> 32, distinct & 0xFFFFFFFF
        edges = np.linspace(0, len(nodes), math.ceil(len(nodes) / chunk_rows(device)) + 1).astype(int)
        chunks = [(slice(a, b), slice(*np.searchsorted(rows, [a, b]))) for a, b in pairwise(edges)]
        shares = (repeats / counts[rows]).astype(np.float32)
        arrays = nodes, counts, rows, targets, shares, pairs, tree.owners
        return cls(chunks, *(upload(array, device) for array in arrays))


def _logit_rule(config: Any) -> tuple[float, float | None]:
    """What the family does to the head's output: a factor (Cohere, Granite), then a soft cap (Gemma)."""
    factor = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
    return factor, getattr(config, "final_logit_softcapping", None)


@torch.no_grad()
def cross_entropy(
    hidden: Tensor, head: Projection, labels: Labels, config: Any, scale: float | None
) -> tuple[Tensor, Tensor | None]:
    """Each label's loss, and the gradient of `scale` times their sum with respect to `hidden` [rows, d_model].

    A row's gradient is count · (softmax(logits) - its targets' shares) W, so no logits outlive their chunk.
    """
    factor, cap = _logit_rule(config)
    weight = in_slices(head.weight(hidden.dtype))
    slices, width, _ = weight.shape
    losses = torch.empty_like(labels.shares)
    dhidden = torch.empty_like(hidden)
    for rows, pairs in labels.chunks:
        logits = products(hidden[rows].expand(slices, -1, -1), weight.mT).float()  # [slices, rows, width]
        if head.bias is not None:
            logits += head.bias.view(slices, 1, width)
        if factor != 1:
            logits *= factor
        slope = None
        if cap is not None:
            slope = logits.div_(cap).tanh_().square().neg_().add_(1)
            logits *= cap
        # The softmax is taken in place, which halves its memory.
        row, target = labels.rows[pairs] - rows.start, labels.targets[pairs]
        places = target // width, row, target % width
        picked = logits.sub_(logits.amax(2, keepdim=True).amax(0))[places]
        total = logits.exp_().sum(2).sum(0)
        losses[pairs] = total[row].log() - picked
        if scale is not None:
            logits.div_(total[:, None])[places] -= labels.shares[pairs]
            if slope is not None:
                logits *= slope
            direction = products(logits.to(hidden.dtype), weight).sum(0)
            dhidden[rows] = direction * (labels.counts[rows, None] * (scale * factor))
        del logits, slope  # before the next chunk's are made
    return losses[labels.pairs], None if scale is None else dhidden
