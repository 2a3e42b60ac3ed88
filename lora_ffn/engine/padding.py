"""Rows side by side, for models that cannot take a tree. In a causal model, padding on the right changes nothing."""

from collections.abc import Sequence

import numpy as np

from lora_ffn.engine.tree import Tree

SLACK = 128  # tokens of padding that cost less than a further pass, on top of a quarter of the real ones


def padded_batches(lengths: Sequence[Sequence[int]], limit: int) -> list[list[int]]:
    """Indices of groups of rows with these lengths, in passes of at most `limit` tokens (a larger group goes alone)."""
    passes: list[list[int]] = []
    rows: list[int] = []
    for index in sorted(range(len(lengths)), key=lambda i: -max(lengths[i])):
        rows += lengths[index]
        if not passes or len(rows) * max(rows) > min(limit, 1.25 * sum(rows) + SLACK):
            passes.append([])
            rows = list(lengths[index])
        passes[-1].append(index)
    return passes


def padded_rows(tree: Tree) -> tuple[np.ndarray, np.ndarray]:
    """The [rows, length] tokens of a tree that shares none, and each node's place among them."""
    rows, length = np.cumsum(tree.positions == 0) - 1, tree.positions.max() + 1
    tokens = np.zeros((rows[-1] + 1, length), np.int64)
    tokens[rows, tree.positions] = tree.tokens
    return tokens, rows * length + tree.positions
