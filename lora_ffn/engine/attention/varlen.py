"""A prefix tree's attention in one call of PyTorch's variable-length flash kernel.

Each chain of the tree is one sequence. Its queries are its own nodes, and its keys are its ancestors and then those
nodes. The kernel aligns a causal mask to the last key, so each node sees exactly its path.
"""

import inspect
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.utils.checkpoint import checkpoint

from lora_ffn.engine.transfer import upload
from lora_ffn.engine.tree import Tree
from lora_ffn.model.hardware import has_bfloat16

# A shared prefix's keys are copied for each chain. These limits count copies of all of a pass's keys.
KEPT_COPIES = 2.5  # beyond this they are gathered again for the backward pass
MOST_COPIES = 16  # beyond this the pass goes by blocks, where short chains share one copy
# The kernel always takes grouped heads, but only newer releases ask to be told.
_GROUPED = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


def has_varlen_kernel(query: Tensor, value: Tensor) -> bool:
    """Flash attention takes 16 bits, on NVIDIA GPUs with bfloat16, and heads of one width up to 256."""
    width = query.shape[-1]
    fits = query.dtype == value.dtype and value.itemsize == 2 and width == value.shape[-1] <= 256 and width % 8 == 0
    nvidia = query.is_cuda and torch.version.hip is None
    return nvidia and fits and has_bfloat16(query.device) and torch.backends.cuda.is_flash_attention_available()


class Chains(NamedTuple):
    keys: Tensor  # the nodes that each chain sees, one chain after another
    query_edges: Tensor  # [chains + 1]
    key_edges: Tensor  # [chains + 1]
    longest: int  # no chain sees more

    @classmethod
    def of(cls, tree: Tree, device: torch.device, rounded: bool = False) -> "Chains | None":
        """`rounded` adds empty chains, and keys that belong to none, so that similar trees get equal shapes."""
        edges, nodes = tree.chain_edges(), len(tree.tokens)
        if sum(tree.positions[stop - 1] + 1 for stop in edges[1:]) > MOST_COPIES * nodes:
            return None
        paths = [np.flatnonzero(tree.ends[:stop] >= stop) for stop in edges[1:]]
        keys, longest = np.concatenate(paths), max(map(len, paths))
        bounds = np.array([edges, np.cumsum([0, *map(len, paths)])], np.int32)
        if rounded:
            room = nodes * 5 // 4 * 2 ** max(0, math.ceil(math.log2(len(keys) / (nodes * 5 // 4))))
            keys = np.pad(keys, (0, room - len(keys)), constant_values=nodes)
            bounds = np.pad(bounds, [(0, 0), (0, (4 - len(paths)) % 8)], mode="edge")
            longest = max(128, 2 ** (longest - 1).bit_length())
        return cls(upload(keys, device), upload(bounds[0], device), upload(bounds[1], device), longest)


class _Gather(torch.autograd.Function):
    """x[keys], where the key len(x) is padding. The gradient of a key that many chains share is summed in float32."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, keys: Tensor) -> Tensor:
        ctx.keys, ctx.nodes = keys, len(x)
        return x.index_select(0, keys.clamp(max=len(x) - 1))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        total = grads[0].new_zeros(ctx.nodes + 1, *grads[0].shape[1:], dtype=torch.float32)
        return total.index_add_(0, ctx.keys, grads[0].float())[:-1].to(grads[0].dtype), None


def flash_attention(*arguments: Any, scale: float, window: int | None = None) -> Tensor:
    """`varlen_attn`, causal and with grouped heads."""
    output = varlen_attn(*arguments, scale=scale, window_size=(-1 if window is None else window - 1, 0), **_GROUPED)  # type: ignore[arg-type]
    assert isinstance(output, Tensor)
    return output


def varlen_attention(
    query: Tensor, key: Tensor, value: Tensor, chains: Chains, scale: float, window: int | None
) -> Tensor:
    """[heads, nodes, width] -> [nodes, heads, width]"""
    sizes = chains.query_edges, chains.key_edges, chains.longest, chains.longest

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        keys, values = (_Gather.apply(x.transpose(0, 1), chains.keys) for x in (key, value))
        return flash_attention(query.transpose(0, 1).contiguous(), keys, values, *sizes, scale=scale, window=window)

    if len(chains.keys) > KEPT_COPIES * key.shape[1] and torch.is_grad_enabled():
        return checkpoint(attend, query, key, value, use_reentrant=False, preserve_rng_state=False)
    return attend(query, key, value)
