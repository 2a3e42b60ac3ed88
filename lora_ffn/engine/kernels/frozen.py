"""A frozen matrix W [out, in], however it is stored."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from lora_ffn.engine.kernels.matmul import addmm


class FrozenWeight(ABC):
    """A format that can multiply without unpacking overrides `forward` or `backward`. Both may overwrite `onto`."""

    @abstractmethod
    def dense(self, dtype: torch.dtype) -> Tensor: ...

    def forward(self, x: Tensor, onto: Tensor | None = None) -> Tensor:
        """onto + x Wᵀ"""
        return addmm(onto, x, self.dense(x.dtype).T)

    def backward(self, dy: Tensor, onto: Tensor | None = None) -> Tensor:
        """onto + dy W"""
        return addmm(onto, dy, self.dense(dy.dtype))


@dataclass(frozen=True)
class Dense(FrozenWeight):
    weight: Tensor
    transposed: bool = False

    def dense(self, dtype: torch.dtype) -> Tensor:
        return self.weight.T if self.transposed else self.weight


@dataclass(frozen=True)
class Nf4(FrozenWeight):
    packed: Any

    def dense(self, dtype: torch.dtype) -> Tensor:
        from bitsandbytes.functional import dequantize_4bit

        return dequantize_4bit(self.packed.data, self.packed.quant_state).to(dtype)


def is_frozen_linear(module: nn.Module) -> bool:
    known = type(module) in (nn.Linear, Conv1D) or type(module).__name__ == "Linear4bit"
    return known and not any(parameter.requires_grad for parameter in module.parameters())


def frozen_weight(module: Any) -> FrozenWeight:
    """Of a module that `is_frozen_linear`. Call this inside the forward pass: a sharded weight is whole only there."""
    if getattr(module.weight, "quant_state", None):
        return Nf4(module.weight)
    return Dense(module.weight, transposed=isinstance(module, Conv1D))
