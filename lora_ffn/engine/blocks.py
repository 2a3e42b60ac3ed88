"""Cut a prefix tree's attention into small dense blocks, so that little work goes on pairs that are masked."""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from torch import Tensor

from lora_ffn.data.tree import Tree
from lora_ffn.engine.transfer import upload


@dataclass(frozen=True)
class Block:
    """Consecutive nodes, and the keys that they see: the ancestors of the first of them, then themselves."""

    queries: slice
    keys: Tensor | slice
    key_count: int
    mask: Tensor | None  # [queries, the last keys]: 0 or -inf. All queries see the earlier keys. None: causal.

    def gather(self, x: Tensor) -> Tensor:
        """[heads, nodes, width] -> [heads, keys, width]"""
        return x[:, self.keys] if isinstance(self.keys, slice) else x.index_select(1, self.keys)

    def scatter_add(self, x: Tensor, values: Tensor) -> None:
        """The gradient of `gather`, added onto `x`."""
        if isinstance(self.keys, slice):
            x[:, self.keys] += values
        else:
            x.index_add_(1, self.keys, values.to(x.dtype))


def _edges(tree: Tree, size: int, cut_chains: bool) -> list[int]:
    """Where blocks begin. Short chains of nodes are joined up to `size`, and long ones cut evenly."""
    edges = [0]
    for start, stop in pairwise(tree.chain_edges()):
        if stop - edges[-1] > size:
            pieces = math.ceil((stop - start) / size) if cut_chains else 1
            edges += [start + (stop - start) * piece // pieces for piece in range(pieces)]
    return sorted({*edges, len(tree.tokens)})


def cut_blocks(tree: Tree, window: int | None, size: int, like: Tensor, fused: bool) -> list[Block]:
    """Blocks of about `size` queries, with masks of the dtype and device of `like`.

    A `fused` kernel takes a whole mask or a causal rule, and needs no help with a long chain.
    """
    if window is not None and window > tree.positions.max():
        window = None
    blocks = []
    for start, stop in pairwise(_edges(tree, size, cut_chains=not fused or window is not None)):
        keys = np.flatnonzero(tree.ends[:stop] > start)
        if window is not None:
            keys = keys[tree.positions[keys] > tree.positions[start:stop].min() - window]
        mask = None
        if not fused or window is not None or tree.ends[keys].min() < stop:
            queries = np.arange(start, stop)[:, None]
            hidden = (keys > queries) | (tree.ends[keys] <= queries)
            if window is not None:
                hidden |= tree.positions[queries] - tree.positions[keys] >= window
            first = 0 if fused else hidden.any(axis=0).argmax()
            mask = upload(np.where(hidden[:, first:], -np.inf, 0).astype(np.float32), like.device).to(like.dtype)
        contiguous = stop - keys[0] == len(keys)
        index = slice(int(keys[0]), stop) if contiguous else upload(keys, like.device)
        blocks.append(Block(slice(start, stop), index, len(keys), mask))
    return blocks
