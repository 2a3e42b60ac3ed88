"""Attention over a prefix tree: each node sees itself and its ancestors, within the layer's window."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from lora_ffn.engine.attention.blocks import Block, cut_blocks, fused_attention
from lora_ffn.engine.attention.stacked import Scoring, stacked_attention
from lora_ffn.engine.attention.stacks import Stacks
from lora_ffn.engine.attention.varlen import Chains, has_varlen_kernel, varlen_attention
from lora_ffn.engine.kernels.matmul import compute_dtype
from lora_ffn.engine.tree import Tree

IMPLEMENTATION = "lora_ffn_tree"
LONG_ROW = 20  # in tokens for each of a head's channels


def has_fused_kernel(device: torch.device) -> bool:
    """Whether the fused kernel beats batched products on any tree."""
    return device.type == "cuda"


def fuses_row(tokens: int, width: int, dtype: torch.dtype, device: torch.device) -> bool:
    """Whether it does on one whole row with no window. On a CPU that takes a long one, in float32."""
    return device.type == "cpu" and dtype == torch.float32 and tokens >= LONG_ROW * width


class TreeAttention:
    """One pass's tree, laid out once for all the layers that share a window."""

    def __init__(self, tree: Tree | Chains) -> None:
        """Given only chains, as in a CUDA graph, it has only the variable-length kernel."""
        self.tree = tree
        self.chains = cache(lambda device: tree if isinstance(tree, Chains) else Chains.of(tree, device))
        self.blocks: dict[int | None, list[Block]] = {}
        self.stacks: dict[tuple[int | None, int], Stacks] = {}

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
        softcap: float | None,
        dropout: float,
    ) -> Tensor:
        """[heads, nodes, width] -> [nodes, heads, width]"""
        if key.itemsize > value.itemsize:  # rotated in float32. Softmax ignores what all keys have in common.
            key = key if softcap else key - key.detach().mean(1, keepdim=True)
            query, key = query.to(value.dtype), key.to(value.dtype)
        plain = not dropout and softcap is None
        if plain and has_varlen_kernel(query, value) and (chains := self.chains(query.device)):
            return varlen_attention(query, key, value, chains, scale, window)
        if isinstance(self.tree, Chains):
            raise NotImplementedError("attention that the variable-length kernel cannot compute")
        dtype = value.dtype
        query, key, value = (x.to(compute_dtype(dtype, x.device)) for x in (query, key, value))
        nodes, width = query.shape[1:]
        whole_row = self.tree.positions[-1] == nodes - 1 and (window or nodes) >= nodes
        # With dropout, or values of another width, PyTorch would keep every attention weight.
        if plain and whole_row and value.shape[2] == width and fuses_row(nodes, width, dtype, query.device):
            row = query[None], key[None], value[None]
            output = nn.functional.scaled_dot_product_attention(*row, is_causal=True, scale=scale, enable_gqa=True)
            return output[0].transpose(0, 1)
        if softcap is None and has_fused_kernel(query.device):
            if window not in self.blocks:
                self.blocks[window] = cut_blocks(self.tree, window, query)
            return fused_attention(query, key, value, self.blocks[window], scale=scale, dropout_p=dropout).to(dtype)
        if (window, len(key)) not in self.stacks:
            self.stacks[window, len(key)] = Stacks.of(self.tree, window, len(query), key)
        return stacked_attention(query, key, value, self.stacks[window, len(key)], Scoring(scale, softcap, dropout)).to(
            dtype
        )


def _window(*, local_size: int | None = None, **others: Any) -> int | None:
    """Stands in for a layer's mask. Only the mask is sure of the window: a config may name one that is never used."""
    return local_size


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | int | None,
    *,
    tree_attention: TreeAttention,
    scaling: float | None = None,
    softcap: float | None = None,
    dropout: float = 0.0,
    **others: Any,
) -> tuple[Tensor, None]:
    if isinstance(attention_mask, Tensor) or any(others.get(name) is not None for name in ("s_aux", "position_bias")):
        raise NotImplementedError("attention with its own mask, bias or sinks")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    output = tree_attention(query.squeeze(0), key.squeeze(0), value.squeeze(0), scale, attention_mask, softcap, dropout)
    return output[None], None


AttentionInterface.register(IMPLEMENTATION, _attend)
AttentionMaskInterface.register(IMPLEMENTATION, _window)
