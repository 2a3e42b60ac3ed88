"""Cut a prefix tree's attention into blocks of one height and stack them, so that few calls serve many short rows."""

import math
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from lora_ffn.engine.transfer import additive_mask, upload
from lora_ffn.engine.tree import Tree

LANE = 32  # sides that are multiples of this fill the vector registers, and let kernels built for a shape serve again
CPU_SCORES, GPU_SCORES = 2**19 + 2**18, 2**26  # in one stack; on a CPU they stay in the cache


@dataclass(frozen=True)
class Stack:
    """Blocks of consecutive nodes, with their keys padded to one count."""

    batch: slice  # its (block, key head) pairs among those of all stacks
    keys: Tensor  # [blocks · key heads · keys]
    mask: Tensor  # [blocks, 1, height, 1, the last keys]: 0 or -inf. All queries see the earlier keys.

    def gather(self, rows: Tensor) -> Tensor:
        """[nodes · key heads, width] -> [blocks · key heads, keys, width]"""
        return rows.index_select(0, self.keys).view(self.batch.stop - self.batch.start, -1, rows.shape[1])

    def scatter_add(self, rows: Tensor, values: Tensor) -> None:
        """The gradient of `gather`, added onto `rows`."""
        rows.index_add_(0, self.keys, values.flatten(0, 1).to(rows.dtype))


@dataclass(frozen=True)
class Stacks:
    """A tree's stacks. Every index counts (node, key head) pairs: the query heads of one key head move together."""

    stacks: list[Stack]
    height: int
    queries: Tensor  # [all blocks · key heads · height] what each place holds
    places: Tensor  # [nodes · key heads] the reverse
    padding: Tensor  # the places that fill the last block by repeating its last node

    @classmethod
    def of(cls, tree: Tree, window: int | None, heads: int, key: Tensor) -> "Stacks":
        """For `key` [key heads, nodes, width]."""
        count, key_heads = len(tree.tokens), len(key)
        # A taller block has more masked pairs, and a lower one copies its ancestors more often.
        height = min(128, LANE * math.ceil(math.sqrt(tree.positions.mean() + 1) / 8)) if key.is_cpu else 512
        height = min(height, count)
        blocks = [np.arange(start, start + height).clip(max=count - 1) for start in range(0, count, height)]
        left = sorted(((nodes, tree.seen_by(nodes, window)) for nodes in blocks), key=lambda block: -len(block[1]))
        order = np.stack([nodes for nodes, _ in left])

        def pairs(nodes: np.ndarray) -> np.ndarray:
            return (nodes[:, None] * key_heads + np.arange(key_heads)[:, None]).ravel()

        stacks, start = [], 0
        while start < len(left):
            width = LANE * math.ceil(len(left[start][1]) / LANE)
            room = (CPU_SCORES if key.is_cpu else GPU_SCORES) // (heads * height * width)
            members = left[start : start + max(1, room)]
            keys, masked = np.zeros((len(members), width), np.int64), np.ones((len(members), height, width), bool)
            for i, (nodes, seen) in enumerate(members):
                keys[i, : len(seen)], masked[i, :, : len(seen)] = seen, tree.masked(nodes, seen, window)
            first = masked.any(axis=(0, 1)).argmax() // LANE * LANE
            mask = additive_mask(masked[:, None, :, None, first:], key.new_empty(0).float())
            batch = slice(start * key_heads, (start + len(members)) * key_heads)
            stacks.append(Stack(batch, upload(pairs(keys), key.device), mask))
            start += len(members)
        queries = pairs(order)
        _, places = np.unique(queries, return_index=True)
        padding = np.delete(np.arange(len(queries)), places)
        return cls(stacks, height, *(upload(index, key.device) for index in (queries, places, padding)))

    def stack(self, x: Tensor) -> Tensor:
        """[nodes, key heads, group, width] -> [all blocks · key heads, height · group, width]"""
        rows = x.reshape(len(self.places), -1).index_select(0, self.queries)
        return rows.view(-1, self.height * x.shape[2], x.shape[3])

    def unstack(self, x: Tensor, like: Tensor) -> Tensor:
        """The reverse of `stack`, to the nodes and key heads of `like`."""
        return x.view(len(self.queries), -1).index_select(0, self.places).view(*like.shape[:2], -1, x.shape[2])
