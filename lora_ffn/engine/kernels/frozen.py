"""A frozen matrix W [out, in], however it is stored."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from lora_ffn.engine.kernels.int8 import Int8Matrix
from lora_ffn.engine.kernels.matmul import addmm
from lora_ffn.model.hardware import has_int8

INT8_COPY = "int8_copy"  # the attribute in which an engine lends a dense layer an `Int8Matrix` of its weight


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
    copy: Int8Matrix | None = None
    """For the backward product alone, so that the loss is untouched."""

    def dense(self, dtype: torch.dtype) -> Tensor:
        return self.weight.to(dtype)

    def backward(self, dy: Tensor, onto: Tensor | None = None) -> Tensor:
        return super().backward(dy, onto) if self.copy is None else self.copy.addmm(onto, dy)


@dataclass(frozen=True)
class Int8(FrozenWeight):
    """Without int8 instructions it is unpacked for each product."""

    matrix: Int8Matrix  # Wᵀ

    def dense(self, dtype: torch.dtype) -> Tensor:
        return self.matrix.dense(dtype).T

    def forward(self, x: Tensor, onto: Tensor | None = None) -> Tensor:
        return self.matrix.addmm(onto, x) if has_int8(x.device) else super().forward(x, onto)

    def backward(self, dy: Tensor, onto: Tensor | None = None) -> Tensor:
        return self.matrix.addmm_transposed(onto, dy) if has_int8(dy.device) else super().backward(dy, onto)


@dataclass(frozen=True)
class Nf4(FrozenWeight):
    packed: Any

    def dense(self, dtype: torch.dtype) -> Tensor:
        from bitsandbytes.functional import dequantize_4bit

        return dequantize_4bit(self.packed.data, self.packed.quant_state).to(dtype)


def is_frozen_linear(module: nn.Module) -> bool:
    known = type(module) in (nn.Linear, Conv1D) or type(module).__name__ in ("Linear4bit", "Int8Linear")
    return known and not any(parameter.requires_grad for parameter in module.parameters())


def frozen_weight(module: Any) -> FrozenWeight:
    """Of a module that `is_frozen_linear`. Call this inside the forward pass: a sharded weight is whole only there."""
    if hasattr(type(module), "frozen_weight"):
        return module.frozen_weight
    if getattr(module.weight, "quant_state", None):
        return Nf4(module.weight)
    return Dense(module.weight.T if isinstance(module, Conv1D) else module.weight, vars(module).get(INT8_COPY))
