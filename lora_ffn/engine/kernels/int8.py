"""A frozen matrix in eight bits, and its products. The other factor is rounded too, with one scale for each token."""

import math
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lora_ffn.engine.kernels.compiled import compilable
from lora_ffn.engine.kernels.matmul import mm

BLOCK = 64  # channels that are rotated together
FEWEST_ROWS = 17  # that CUDA's kernel takes
ALIGNMENT = 8  # which it needs of both widths


class Int8Matrix(NamedTuple):
    """M ≈ diag(smoothing) · H · values · diag(scales), where H is block-diagonal with Hadamard blocks.

    In x M, H spreads a large entry of either factor over its block, so that one scale can serve a whole row of x or
    column of M. `smoothing` first shrinks the channels that are large in every x.
    """

    values: Tensor  # [in, out]
    scales: Tensor  # [out]
    smoothing: Tensor | None  # [in]

    @classmethod
    def of(cls, matrix: Tensor, sample: Tensor | None = None) -> "Int8Matrix":
        """`sample` holds some typical x. The scales are bfloat16, so that no later rounding changes them."""
        smoothing, block = None, _hadamard(len(matrix), torch.float32, matrix.device)
        if sample is not None:  # this makes ‖x ⊙ smoothing‖ · ‖M / smoothing‖, and with it the error, least
            sizes = nn.functional.normalize(sample.float()).norm(dim=0), matrix.norm(dim=1, dtype=torch.float32)
            of_x, of_m = (size / size.mean().clamp(min=1e-30) + 0.1 for size in sizes)
            smoothing = (of_m / of_x).sqrt().bfloat16()
        values, scales = matrix.new_empty(matrix.shape, dtype=torch.int8), []
        values = values.view(matrix.shape[::-1]).T if matrix.is_cuda else values  # as each multiplies fastest
        width = 64 * math.ceil(2 ** (13 if matrix.is_cpu else 19) / len(matrix))
        for part, result in zip(matrix.split(width, 1), values.split(width, 1), strict=True):
            part = part.float() if smoothing is None else part / smoothing.float()[:, None]
            part = (block / len(block) @ part.unflatten(0, (-1, len(block)))).flatten(0, 1)
            scales.append((part.abs().amax(0) / 126.9).clamp(min=1e-30).bfloat16())
            result.copy_(part.div_(scales[-1].float()).round_())
        return cls(values, torch.cat(scales), smoothing)

    def dense(self, dtype: torch.dtype) -> Tensor:
        transposed = _rotate(self.values.T * self.scales.float()[:, None])
        return (transposed if self.smoothing is None else transposed.mul_(self.smoothing)).to(dtype).T

    def addmm(self, onto: Tensor | None, x: Tensor) -> Tensor:
        """onto + x M"""
        values, scales = _quantize(_rotate(_times(_in_range(x), self.smoothing)))
        return _rescale(_int_mm(values, self.values), scales, self.scales, onto).to(x.dtype)

    def addmm_transposed(self, onto: Tensor | None, x: Tensor) -> Tensor:
        """onto + x Mᵀ. Here no rotation helps to round x."""
        values, scales = _quantize(_in_range(x) * self.scales)
        sums = _rotate(_int_mm(values, self.values.T).to(scales.dtype))
        return _rescale(sums, scales, self.smoothing, onto).to(x.dtype)


@cache
def _hadamard(width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The largest block of ±1, up to `BLOCK` wide, that divides `width`. H H = len(H) · I."""
    matrix, pair = torch.ones(1, 1, device="cpu"), torch.tensor([[1.0, 1.0], [1.0, -1.0]], device="cpu")
    while len(matrix) < math.gcd(width, BLOCK):
        matrix = torch.kron(pair, matrix)
    return matrix.to(device, dtype)


def _rotate(x: Tensor) -> Tensor:
    block = _hadamard(x.shape[1], x.dtype, x.device)
    return mm(x.reshape(-1, len(block)), block).view(x.shape)


def _in_range(x: Tensor) -> Tensor:
    """The integer sums are too large for float16."""
    return x.float() if x.dtype == torch.float16 else x


def _times(x: Tensor, columns: Tensor | None) -> Tensor:
    return x if columns is None else x * columns


def _int_mm(left: Tensor, right: Tensor) -> Tensor:
    if left.is_cuda and len(left) < FEWEST_ROWS:
        return torch._int_mm(nn.functional.pad(left, (0, 0, 0, FEWEST_ROWS - len(left))), right)[: len(left)]
    return torch._int_mm(left, right)


@compilable
def _quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """x ≈ values ⊙ scales"""
    # 126, because bfloat16 can round the scale down, and then the largest quotient up.
    scales = (x.amax(1, keepdim=True).maximum(-x.amin(1, keepdim=True)) / 126).clamp(min=1e-30)
    return (x / scales).round_().to(torch.int8), scales


@compilable
def _rescale(sums: Tensor, rows: Tensor, columns: Tensor | None, onto: Tensor | None) -> Tensor:
    """onto + sums ⊙ rows ⊙ columns, in the dtype of `rows`."""
    y = sums.to(rows.dtype, copy=True)
    y = y if columns is None else y.mul_(columns)
    return y.mul_(rows) if onto is None else torch.addcmul(onto, y, rows, out=y)
