"""When each of the fast engine's optional parts is worth trying, and what it must pass.

No rule looks at a clock, so the same command makes the same choices, on every rank.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from lora_ffn.engine.fast import FastEngine
from lora_ffn.engine.int8_backward import copied_layers
from lora_ffn.engine.memory import spare_memory
from lora_ffn.model.hardware import has_int8, int8_pays
from lora_ffn.model.load import quantization_of

# Tokens times d_ff, summed over the layers, from which compiled kernels save twice what a first compilation takes.
COMPILED_WORK = {"cpu": 4e10, "cuda": 3e12}
# From which int8 products earn back making the copies and checking them. The check has to emulate bfloat16 in float32.
INT8_TOKENS = {torch.bfloat16: 3000, torch.float32: 6000}
INT8_WIDTH = 512  # below this, rounding a product's factors takes as long as it saves


@dataclass(frozen=True)
class Speedup:
    pays: Callable[[FastEngine, int | None], bool]
    """In a run of about so many tokens. Only `auto` asks."""
    obstacle: Callable[[FastEngine, bool, int], str | None] = lambda engine, forced, longest: None
    """Why it cannot be used."""
    judged_by_accuracy: Callable[[FastEngine, bool], bool] = lambda engine, forced: False
    """It must be as accurate as stock PEFT in bfloat16, where others must match the stock model."""


def _int8_backward(engine: FastEngine, tokens: int | None) -> bool:
    wide = len(engine.fused) == len(engine.layout.ffns) and engine.layout.config.hidden_size >= INT8_WIDTH
    fits = int8_pays(engine.device) and engine.dtype in INT8_TOKENS and not quantization_of(engine.model)
    return wide and fits and (tokens is None or tokens >= INT8_TOKENS[engine.dtype])


def _int8_obstacle(engine: FastEngine, forced: bool, longest: int) -> str | None:
    if engine.sharded or not has_int8(engine.device):
        return "it needs int8 instructions and a base that is not sharded"
    size = sum(layer.weight.numel() for layer in copied_layers(engine.model, engine.layout))
    return "memory is short" if not forced and size > spare_memory(engine, longest) else None


def _compile(engine: FastEngine, tokens: int | None) -> bool:
    return (tokens or 0) * sum(ffn.d_ff for ffn, _ in engine.fused) >= COMPILED_WORK.get(
        engine.device.type, float("inf")
    )


def _cuda_graphs(engine: FastEngine, tokens: int | None) -> bool:
    return engine.device.type == "cuda" and engine.trees and not engine.sharded and not engine.trace.dropout


# By option, in the order in which they are tried.
SPEEDUPS = {
    "int8_backward": Speedup(
        _int8_backward, _int8_obstacle, lambda engine, forced: not forced or engine.dtype == torch.float32
    ),
    "compile": Speedup(_compile),
    "cuda_graphs": Speedup(_cuda_graphs),
}
