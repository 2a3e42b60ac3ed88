"""A prefix tree's attention by PyTorch's fused kernel, a block at a time, so that few pairs are computed and masked."""

import math
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

from lora_ffn.engine.transfer import additive_mask, upload
from lora_ffn.engine.tree import Tree

# cuDNN's kernel builds a plan for each new shape, and few of ours come twice.
without_cudnn = partial(sdpa_kernel, [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


@dataclass(frozen=True)
class Block:
    """Consecutive nodes, and the keys that they see: the ancestors of the first of them, then themselves."""

    size: int
    keys: Tensor | slice
    mask: Tensor | None  # [queries, keys]: 0 or -inf. None: causal.

    def gather(self, x: Tensor) -> Tensor:
        """[heads, nodes, width] -> [heads, keys, width]"""
        return x[:, self.keys] if isinstance(self.keys, slice) else x.index_select(1, self.keys)


def _edges(tree: Tree, size: int, cut_chains: bool) -> list[int]:
    """Where blocks begin. Short chains of nodes are joined up to `size`, and long ones cut evenly."""
    edges = [0]
    for start, stop in pairwise(tree.chain_edges()):
        if stop - edges[-1] > size:
            pieces = math.ceil((stop - start) / size) if cut_chains else 1
            edges += [start + (stop - start) * piece // pieces for piece in range(pieces)]
    return sorted({*edges, len(tree.tokens)})


def cut_blocks(tree: Tree, window: int | None, like: Tensor) -> list[Block]:
    """Blocks with masks of the dtype and device of `like`. Without a window, a long chain is one causal block."""
    if window is not None and window > tree.positions.max():
        window = None
    blocks = []
    for start, stop in pairwise(_edges(tree, 128 if like.is_cpu else 512, cut_chains=window is not None)):
        nodes = np.arange(start, stop)
        keys = tree.seen_by(nodes, window)
        causal = window is None and tree.ends[keys].min() >= stop
        mask = None if causal else additive_mask(tree.masked(nodes, keys, window), like)
        index = slice(int(keys[0]), stop) if stop - keys[0] == len(keys) else upload(keys, like.device)
        blocks.append(Block(len(nodes), index, mask))
    return blocks


@without_cudnn()
def fused_attention(query: Tensor, key: Tensor, value: Tensor, blocks: list[Block], **options: Any) -> Tensor:
    """[heads, nodes, width] -> [nodes, heads, width]"""
    group = len(query) // len(key)
    outputs = []
    for block, rows in zip(blocks, query.split([block.size for block in blocks], dim=1), strict=True):
        keys, values = (block.gather(x).repeat_interleave(group, dim=0)[None] for x in (key, value))
        mask = causal_lower_right(block.size, keys.shape[2]) if block.mask is None else block.mask
        output = nn.functional.scaled_dot_product_attention(rows[None], keys, values, mask, **options)
        outputs.append(output[0].transpose(0, 1))
    return torch.cat(outputs)
