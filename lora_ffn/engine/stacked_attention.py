"""A prefix tree's attention by batched products, a stack of blocks at a time."""

from typing import Any

import torch
from torch import Tensor

from lora_ffn.engine.products import products
from lora_ffn.engine.stacks import Stack, Stacks

KEPT_SCORES = 2**21  # attention weights that a head keeps for the backward pass; the rest are recomputed


def _weights(query: Tensor, key: Tensor, stack: Stack, softcap: float | None) -> tuple[Tensor, Tensor | None]:
    """softmax(cap(q kᵀ) + mask) and the cap's slope. q is [blocks · key heads, height · group, width]."""
    scores, slope = products(query, key.mT), None
    if softcap is not None:
        slope = 1 - scores.div_(softcap).tanh_().square()
        scores.mul_(softcap)
    blocks, _, height, _, masked = stack.mask.shape
    scores.view(blocks, len(key) // blocks, height, -1, key.shape[1])[..., -masked:].add_(stack.mask)
    return scores.softmax(-1), slope


class _StackedAttention(torch.autograd.Function):
    """query and the result are [nodes, key heads, group, width]; key and value are [nodes · key heads, width]."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, plan: Stacks, scale: float, softcap: float | None
    ) -> Tensor:
        rows = plan.stack(query).mul_(scale)
        output = rows.new_empty(*rows.shape[:2], value.shape[1])
        kept, room = [], KEPT_SCORES * query.shape[1:3].numel() if softcap is None and any(ctx.needs_input_grad) else 0
        for stack in plan.stacks:
            weights, _ = _weights(rows[stack.batch], stack.gather(key), stack, softcap)
            products(weights, stack.gather(value), out=output[stack.batch])
            room -= weights.numel()
            kept.append(weights if room >= 0 else None)
        ctx.save_for_backward(rows, key, value, *kept)
        ctx.plan, ctx.scale, ctx.softcap = plan, scale, softcap
        return plan.unstack(output, query)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        rows, key, value, *kept = ctx.saved_tensors
        plan: Stacks = ctx.plan
        doutput, drows = plan.stack(grads[0]), torch.empty_like(rows)
        doutput.view(len(plan.queries), -1).index_fill_(0, plan.padding, 0)
        # A shared prefix collects a term from every block, so these sums are kept wide.
        dkey, dvalue = torch.zeros_like(key, dtype=torch.float32), torch.zeros_like(value, dtype=torch.float32)
        for stack, weights in zip(plan.stacks, kept, strict=True):
            queries, dout, keys, slope = rows[stack.batch], doutput[stack.batch], stack.gather(key), None
            if weights is None:
                weights, slope = _weights(queries, keys, stack, ctx.softcap)
            stack.scatter_add(dvalue, products(weights.mT, dout))
            dscores = torch._softmax_backward_data(products(dout, stack.gather(value).mT), weights, -1, weights.dtype)
            if slope is not None:
                dscores *= slope
            products(dscores, keys, out=drows[stack.batch])
            stack.scatter_add(dkey, products(dscores.mT, queries))
        return plan.unstack(drows.mul_(ctx.scale), grads[0]), dkey.to(key.dtype), dvalue.to(key.dtype), None, None, None


def stacked_attention(
    query: Tensor, key: Tensor, value: Tensor, plan: Stacks, scale: float, softcap: float | None
) -> Tensor:
    """[heads, nodes, width] -> [nodes, heads, width]"""
    grouped = query.transpose(0, 1).unflatten(1, (len(key), -1))
    key, value = (x.transpose(0, 1).contiguous().flatten(0, 1) for x in (key, value))
    return _StackedAttention.apply(grouped, key, value, plan, scale, softcap).flatten(1, 2)
