"""A prefix tree's attention by batched products, a stack of blocks at a time."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, bmm

from lora_ffn.engine.attention.stacks import Stack, Stacks
from lora_ffn.engine.kernels.matmul import float32_bmm
from lora_ffn.engine.kernels.softcap import soft_cap_, times_slope_

KEPT_SCORES = 2**21  # attention weights that a head keeps for the backward pass; the rest are recomputed


@dataclass(frozen=True)
class Scoring:
    """weights = dropout(softmax(softcap(scale · q kᵀ) + mask))"""

    scale: float
    softcap: float | None
    dropout: float

    def weights(self, query: Tensor, key: Tensor, stack: Stack) -> tuple[Tensor, Tensor]:
        """The weights before dropout, and the capped scores. q is [blocks · key heads, height · group, width].

        Scores are float32: with biases like Qwen2's they reach the hundreds, where bfloat16 has steps of 1 or more.
        """
        capped = soft_cap_(float32_bmm(query, key.mT).mul_(self.scale), self.softcap)
        scores = capped if self.softcap is None else capped.clone()
        blocks, _, height, _, masked = stack.mask.shape
        scores.view(blocks, len(key) // blocks, height, -1, key.shape[1])[..., -masked:].add_(stack.mask)
        return torch.softmax(scores, -1, out=scores).to(query.dtype), capped

    def dropped(self, x: Tensor, survivors: Tensor | None) -> Tensor:
        return x if survivors is None else (x * survivors).div_(1 - self.dropout)


class _StackedAttention(torch.autograd.Function):
    """query and the result are [nodes, key heads, group, width]; key and value are [nodes · key heads, width]."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, plan: Stacks, scoring: Scoring) -> Tensor:
        rows = plan.stack(query)
        output = rows.new_empty(*rows.shape[:2], value.shape[1])
        keeps = scoring.softcap is None and any(ctx.needs_input_grad)
        kept, room = [], KEPT_SCORES * query.shape[1:3].numel() * keeps
        for stack in plan.stacks:
            weights, _ = scoring.weights(rows[stack.batch], stack.gather(key), stack)
            survivors = (
                torch.empty_like(weights, dtype=torch.bool).bernoulli_(1 - p) if (p := scoring.dropout) else None
            )
            bmm(scoring.dropped(weights, survivors), stack.gather(value), out=output[stack.batch])
            room -= weights.numel()
            kept += [weights if room >= 0 else None, survivors]
        ctx.save_for_backward(rows, key, value, *kept)
        ctx.plan, ctx.scoring = plan, scoring
        return plan.unstack(output, query)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        rows, key, value, *kept = ctx.saved_tensors
        plan: Stacks = ctx.plan
        scoring: Scoring = ctx.scoring
        doutput, drows = plan.stack(grads[0]), torch.empty_like(rows)
        doutput.view(len(plan.queries), -1).index_fill_(0, plan.padding, 0)
        # A shared prefix collects a term from every block, so these sums are kept wide.
        dkey, dvalue = torch.zeros_like(key, dtype=torch.float32), torch.zeros_like(value, dtype=torch.float32)
        for stack, weights, survivors in zip(plan.stacks, kept[::2], kept[1::2], strict=True):
            queries, dout, keys = rows[stack.batch], doutput[stack.batch], stack.gather(key)
            weights, capped = scoring.weights(queries, keys, stack) if weights is None else (weights, weights)
            stack.scatter_add(dvalue, bmm(scoring.dropped(weights, survivors).mT, dout))
            dweights = scoring.dropped(bmm(dout, stack.gather(value).mT), survivors)
            dscores = torch._softmax_backward_data(dweights, weights, -1, weights.dtype)
            times_slope_(dscores, capped, scoring.softcap)
            bmm(dscores, keys, out=drows[stack.batch])
            stack.scatter_add(dkey, bmm(dscores.mT, queries))
        dquery = plan.unstack(drows.mul_(scoring.scale), grads[0])
        return dquery, dkey.mul_(scoring.scale).to(key.dtype), dvalue.to(key.dtype), None, None


def stacked_attention(query: Tensor, key: Tensor, value: Tensor, plan: Stacks, scoring: Scoring) -> Tensor:
    """[heads, nodes, width] -> [nodes, heads, width]"""
    grouped = query.transpose(0, 1).unflatten(1, (len(key), -1))
    key, value = (x.transpose(0, 1).contiguous().flatten(0, 1) for x in (key, value))
    return _StackedAttention.apply(grouped, key, value, plan, scoring).flatten(1, 2)
