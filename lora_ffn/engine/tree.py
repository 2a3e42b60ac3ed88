"""Lay examples out as a prefix tree, so that a token which several of them share is computed once."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from lora_ffn.data.example import IGNORE, Example
from lora_ffn.engine.batch import Group


@dataclass(frozen=True)
class Tree:
    """Nodes in depth-first order. Node j is node i or one of its ancestors exactly when j <= i < ends[j]."""

    tokens: np.ndarray  # [nodes]
    positions: np.ndarray  # [nodes] depth, which is the token's position in each example that holds it
    ends: np.ndarray  # [nodes] one past the node's last descendant
    sources: np.ndarray  # [labels] the node that predicts each label
    targets: np.ndarray  # [labels] the token to predict
    owners: np.ndarray  # [labels] the index of the label's example

    def chain_edges(self) -> list[int]:
        """Where each chain begins, and then the number of nodes. In a chain each node is the parent of the next."""
        return [0, *(np.flatnonzero(np.diff(self.positions) != 1) + 1).tolist(), len(self.tokens)]

    def padded(self, size: int) -> "Tree":
        """With further chains that have no labels and are no longer than its own, up to `size` nodes."""
        nodes, longest = np.arange(len(self.tokens), size), self.positions.max() + 1
        positions = np.arange(len(nodes)) % longest
        return replace(
            self,
            tokens=np.concatenate([self.tokens, self.tokens[:1].repeat(len(nodes))]),
            positions=np.concatenate([self.positions, positions]),
            ends=np.concatenate([self.ends, (nodes - positions + longest).clip(max=size)]),
        )

    def seen_by(self, nodes: np.ndarray, window: int | None) -> np.ndarray:
        """What consecutive `nodes` may attend to: the ancestors of the first within the window, then themselves."""
        keys = np.flatnonzero(self.ends[: nodes[-1] + 1] > nodes[0])
        return keys if window is None else keys[self.positions[keys] > self.positions[nodes].min() - window]

    def masked(self, nodes: np.ndarray, keys: np.ndarray, window: int | None) -> np.ndarray:
        """[nodes, keys]: true unless the key is the node or one of its ancestors within the window."""
        queries = nodes[:, None]
        masked = (keys > queries) | (self.ends[keys] <= queries)
        return masked if window is None else masked | (self.positions[queries] - self.positions[keys] >= window)


@dataclass(frozen=True)
class _Branch:
    """An example in depth-first order, without its last token, from which nothing is predicted."""

    index: int
    tokens: np.ndarray
    shared: int  # leading tokens that the branch before it also has

    @property
    def new(self) -> int:
        return len(self.tokens) - self.shared


def _branches(examples: Sequence[Example], share: bool = True) -> list[_Branch]:
    branches = []
    previous = np.empty(0, np.int64)
    for index in sorted(range(len(examples)), key=lambda i: examples[i].input_ids[:-1]):
        tokens = np.array(examples[index].input_ids[:-1], np.int64)
        common = min(len(tokens), len(previous)) if share else 0
        differences = np.flatnonzero(tokens[:common] != previous[:common])
        branches.append(_Branch(index, tokens, int(differences[0]) if len(differences) else common))
        previous = tokens
    return branches


def build_tree(examples: Sequence[Example], share: bool = True) -> Tree:
    """The examples' tree. Without `share` each example is a chain of its own."""
    branches = _branches(examples, share)
    tokens, positions, ends = np.empty((3, sum(branch.new for branch in branches)), np.int64)
    labels = []
    path, size = np.empty(0, np.int64), 0
    for branch in branches:
        path = np.concatenate([path[: branch.shared], np.arange(size, size + branch.new)])
        size += branch.new
        tokens[path], positions[path], ends[path] = branch.tokens, np.arange(len(path)), size
        targets = np.array(examples[branch.index].labels[1:], np.int64)
        labels.append(np.stack([path, targets, np.full_like(path, branch.index)])[:, targets != IGNORE])
    return Tree(tokens, positions, ends, *np.concatenate(labels, axis=1))


def tree_size(examples: Sequence[Example], share: bool = True) -> int:
    """How many tokens are computed for these examples."""
    return sum(branch.new for branch in _branches(examples, share))


@dataclass(frozen=True)
class _Load:
    """What a group adds to the groups before it in depth-first order."""

    index: int
    shared: int
    new: int


def _loads(groups: Sequence[Group], share: bool = True) -> list[_Load]:
    heads = _branches([min(group, key=lambda example: example.input_ids) for group in groups], share)
    sizes = [tree_size(groups[head.index], share) if groups[head.index][1:] else len(head.tokens) for head in heads]
    return [_Load(head.index, head.shared, size - head.shared) for head, size in zip(heads, sizes, strict=True)]


def _fill(loads: list[_Load], limit: int, preferred: float = math.inf) -> list[list[int]]:
    parts: list[list[int]] = []
    size, share, left = 0, math.inf, sum(load.new for load in loads)
    for load in loads:
        cheap_cut = size + load.new / 2 > share and load.shared * 16 <= size
        if not parts or size + load.new > limit or cheap_cut:
            parts.append([])
            size = load.shared
            share = size + left / max(1, math.ceil(left / preferred))
        parts[-1].append(load.index)
        size += load.new
        left -= load.new
    return parts


def micro_batches(groups: Sequence[Group], limit: int, preferred: int, share: bool = True) -> list[list[int]]:
    """Indices of groups, in passes whose trees have at most `limit` nodes (a larger group goes alone).

    The nodes are also shared evenly among the fewest passes that keep to about `preferred` each, except where a cut
    would repeat a long shared prefix.
    """
    return _fill(_loads(groups, share), limit, preferred)


def split_across_ranks(groups: Sequence[Group], ranks: int) -> list[list[int]]:
    """Indices of groups for each rank: neighbours in the tree stay together, and the largest tree is least."""
    loads = _loads(groups)
    limits = range(sum(load.new for load in loads) + 1)
    parts = _fill(loads, bisect_left(limits, True, key=lambda limit: len(_fill(loads, limit)) <= ranks))
    return parts + [[] for _ in range(ranks - len(parts))]
