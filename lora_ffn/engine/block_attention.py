"""A prefix tree's attention one block at a time, by batched products or by PyTorch's fused kernel."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

from lora_ffn.engine.blocks import Block
from lora_ffn.engine.products import products

KEPT_SCORES = 2**19  # attention weights that a head keeps for the backward pass; the rest are recomputed


def _weights(query: Tensor, key: Tensor, block: Block, softcap: float | None) -> tuple[Tensor, Tensor | None]:
    """softmax(cap(q kᵀ) + mask) and the cap's slope. q is [kv heads, queries · group, width]."""
    scores, slope = products(query, key.mT), None
    if softcap is not None:
        slope = 1 - scores.div_(softcap).tanh_().square()
        scores.mul_(softcap)
    assert block.mask is not None
    queries, masked = block.mask.shape
    scores.unflatten(1, (queries, -1))[..., -masked:] += block.mask[:, None]
    return scores.softmax(-1), slope


class _BlockAttention(torch.autograd.Function):
    """Batched products, block by block. The heads that share a key head are rows of one product.

    query and the result are [nodes, kv heads, group, width]; key and value are [kv heads, nodes, width].
    """

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, blocks: list[Block], scale: float, softcap: float | None
    ) -> Tensor:
        output = query.new_empty(*query.shape[:-1], value.shape[-1])
        query = torch.mul(query.transpose(0, 1), scale, out=query.new_empty(query.transpose(0, 1).shape))
        key, value = key.contiguous(), value.contiguous()
        kept, room = [], KEPT_SCORES if softcap is None else 0
        for block in blocks:
            rows = query[:, block.queries]
            weights, _ = _weights(rows.flatten(1, 2), block.gather(key), block, softcap)
            output[block.queries] = products(weights, block.gather(value)).unflatten(1, rows.shape[1:3]).transpose(0, 1)
            room -= rows.shape[1] * block.key_count
            kept.append(weights if room >= 0 else None)
        ctx.save_for_backward(query, key, value, *kept)
        ctx.blocks, ctx.scale, ctx.softcap = blocks, scale, softcap
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, *kept = ctx.saved_tensors
        doutput = grads[0].transpose(0, 1).contiguous()
        dquery = query.new_empty(query.transpose(0, 1).shape)
        # A shared prefix collects a term from every block, so these sums are kept wide.
        dkey, dvalue = torch.zeros_like(key, dtype=torch.float32), torch.zeros_like(value, dtype=torch.float32)
        for block, weights in zip(ctx.blocks, kept, strict=True):
            rows, drows = query[:, block.queries].flatten(1, 2), doutput[:, block.queries].flatten(1, 2)
            keys, slope = block.gather(key), None
            if weights is None:
                weights, slope = _weights(rows, keys, block, ctx.softcap)
            dscores = torch._softmax_backward_data(products(drows, block.gather(value).mT), weights, -1, weights.dtype)
            if slope is not None:
                dscores *= slope
            dquery[block.queries] = products(dscores, keys).unflatten(1, (-1, query.shape[2])).transpose(0, 1)
            block.scatter_add(dkey, products(dscores.mT, rows))
            block.scatter_add(dvalue, products(weights.mT, drows))
        return dquery.mul_(ctx.scale), dkey.to(key.dtype), dvalue.to(value.dtype), None, None, None


def batched_attention(
    query: Tensor, key: Tensor, value: Tensor, blocks: list[Block], scale: float, softcap: float | None
) -> Tensor:
    """Batched products a block. [heads, nodes, width] -> [nodes, heads, width]"""
    grouped = query.transpose(0, 1).unflatten(1, (len(key), -1))
    return _BlockAttention.apply(grouped, key, value, blocks, scale, softcap).flatten(1, 2)


# Not cuDNN's kernel, which builds a plan for each new shape: few blocks share one.
@sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
def fused_attention(query: Tensor, key: Tensor, value: Tensor, blocks: list[Block], **options: Any) -> Tensor:
    """One call of PyTorch's fused kernel a block. [heads, nodes, width] -> [nodes, heads, width]"""
    group = len(query) // len(key)
    outputs = []
    sizes = [block.queries.stop - block.queries.start for block in blocks]
    for block, rows in zip(blocks, query.split(sizes, dim=1), strict=True):
        keys, values = (block.gather(x).repeat_interleave(group, dim=0)[None] for x in (key, value))
        mask = causal_lower_right(rows.shape[1], block.key_count) if block.mask is None else block.mask
        output = nn.functional.scaled_dot_product_attention(rows[None], keys, values, mask, **options)
        outputs.append(output[0].transpose(0, 1))
    return torch.cat(outputs)
