"""A prefix tree's attention in one call of PyTorch's variable-length flash kernel.

Each chain of the tree is one sequence. Its queries are its own nodes, and its keys are its ancestors and then those
nodes. The kernel aligns a causal mask to the last key, so each node sees exactly its path.
"""

import inspect
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.utils.checkpoint import checkpoint

from lora_ffn.engine.transfer import upload
from lora_ffn.engine.tree import Tree
from lora_ffn.model.hardware import has_bfloat16

# A shared prefix's keys are copied for each chain. These limits count copies of all of a pass's keys.
KEPT_COPIES = 2  # beyond this they are gathered again for the backward pass
MOST_COPIES = 16  # beyond this the pass goes by blocks, where short chains share one copy
# The kernel always takes grouped heads, but only newer releases ask to be told.
_GROUPED = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


def has_varlen_kernel(query: Tensor, value: Tensor) -> bool:
    """Flash attention takes 16 bits, on NVIDIA GPUs with bfloat16, and heads of one width up to 256."""
    width = query.shape[-1]
    fits = query.dtype == value.dtype and value.itemsize == 2 and width == value.shape[-1] <= 256 and width % 8 == 0
    nvidia = query.is_cuda and torch.version.hip is None
    return nvidia and fits and has_bfloat16(query.device) and torch.backends.cuda.is_flash_attention_available()


@dataclass(frozen=True)
class Chains:
    keys: Tensor  # the nodes that each chain sees, one chain after another
    query_edges: Tensor  # [chains + 1]
    key_edges: Tensor  # [chains + 1]
    most_queries: int
    most_keys: int

    @classmethod
    def of(cls, tree: Tree, device: torch.device) -> "Chains | None":
        edges = tree.chain_edges()
        if sum(tree.positions[stop - 1] + 1 for stop in edges[1:]) > MOST_COPIES * len(tree.tokens):
            return None
        paths = [np.flatnonzero(tree.ends[:stop] >= stop) for stop in edges[1:]]
        key_edges = np.cumsum([0, *map(len, paths)])
        arrays = np.concatenate(paths), np.array(edges, np.int32), key_edges.astype(np.int32)
        keys, queries, key_bounds = (upload(array, device) for array in arrays)
        return cls(keys, queries, key_bounds, int(np.diff(edges).max()), max(map(len, paths)))


def flash_attention(*arguments: Any, scale: float, window: int | None = None) -> Tensor:
    """`varlen_attn`, causal and with grouped heads."""
    output = varlen_attn(*arguments, scale=scale, window_size=(-1 if window is None else window - 1, 0), **_GROUPED)  # type: ignore[arg-type]
    assert isinstance(output, Tensor)
    return output


def varlen_attention(
    query: Tensor, key: Tensor, value: Tensor, chains: Chains, scale: float, window: int | None
) -> Tensor:
    """[heads, nodes, width] -> [nodes, heads, width]"""
    sizes = chains.query_edges, chains.key_edges, chains.most_queries, chains.most_keys

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        # Gathered from float32, so that the gradient of a key that many chains share is summed in float32.
        keys, values = (x.transpose(0, 1).float().index_select(0, chains.keys).to(x.dtype) for x in (key, value))
        return flash_attention(query.transpose(0, 1).contiguous(), keys, values, *sizes, scale=scale, window=window)

    if len(chains.keys) > KEPT_COPIES * key.shape[1] and torch.is_grad_enabled():
        return checkpoint(attend, query, key, value, use_reentrant=False, preserve_rng_state=False)
    return attend(query, key, value)
