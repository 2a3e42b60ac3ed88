"""Lay examples out as a prefix tree, so that a token which several of them share is computed once."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lora_ffn.data.example import IGNORE, Example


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

    def seen_by(self, nodes: np.ndarray, window: int | None) -> np.ndarray:
        """What consecutive `nodes` may attend to: the ancestors of the first within the window, then themselves."""
        keys = np.flatnonzero(self.ends[: nodes[-1] + 1] > nodes[0])
        return keys if window is None else keys[self.positions[keys] > self.positions[nodes].min() - window]

    def hidden(self, nodes: np.ndarray, keys: np.ndarray, window: int | None) -> np.ndarray:
        """[nodes, keys]: true unless the key is the node or one of its ancestors within the window."""
        queries = nodes[:, None]
        hidden = (keys > queries) | (self.ends[keys] <= queries)
        return hidden if window is None else hidden | (self.positions[queries] - self.positions[keys] >= window)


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


def tree_size(examples: Sequence[Example]) -> int:
    """How many tokens are computed for these examples when prefixes are shared."""
    return sum(branch.new for branch in _branches(examples))


def _fill(branches: list[_Branch], limit: int, preferred: float = math.inf) -> list[list[int]]:
    groups: list[list[int]] = []
    size, share, left = 0, math.inf, sum(branch.new for branch in branches)
    for branch in branches:
        cheap_cut = size + branch.new / 2 > share and branch.shared * 16 <= size
        if not groups or size + branch.new > limit or cheap_cut:
            groups.append([])
            size = branch.shared
            share = size + left / max(1, math.ceil(left / preferred))
        groups[-1].append(branch.index)
        size += branch.new
        left -= branch.new
    return groups


def micro_batches(examples: Sequence[Example], limit: int, preferred: int, share: bool = True) -> list[list[int]]:
    """Indices of examples, in groups whose trees have at most `limit` nodes (a longer example goes alone).

    The nodes are also shared evenly among the fewest groups that keep to about `preferred` each, except where a cut
    would repeat a long shared prefix.
    """
    return _fill(_branches(examples, share), limit, preferred)


def share_out(examples: Sequence[Example], parts: int) -> list[list[int]]:
    """Indices of examples for each rank: neighbours in the tree stay together, and the largest tree is least."""
    branches = _branches(examples)
    limits = range(sum(branch.new for branch in branches) + 1)
    groups = _fill(branches, bisect_left(limits, True, key=lambda limit: len(_fill(branches, limit)) <= parts))
    return groups + [[] for _ in range(parts - len(groups))]
