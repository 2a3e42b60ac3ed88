"""Matrix products, each through the best kernel that PyTorch has for the hardware."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from lora_ffn.model.hardware import has_bfloat16

THIN = 64  # a product with a side this short is bound by memory, as a LoRA factor's is
FEW_ROWS = 128  # as in decoding
TRANSPOSED_ROWS = range(4, 49)


@cache
def compute_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """The dtype in which to multiply.

    PyTorch emulates 16-bit products up to a hundred times slower on a CPU that lacks them. Widening the factors
    and rounding the result once gives what 16-bit hardware gives, which also accumulates in float32.
    """
    native = device.type != "cpu" or (dtype == torch.bfloat16 and has_bfloat16(device))
    return dtype if native or dtype.itemsize > 2 else torch.float32


def _transposed(left: Tensor, right: Tensor) -> Tensor:
    return torch.mm(right.T, left.T).T


def _onednn(left: Tensor, right: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")


@cache
def float32_kernel(rows: int) -> Callable[[Tensor, Tensor], Tensor] | None:
    """One that multiplies so many rows by a wide matrix sooner than `left @ right` does on this CPU.

    MKL takes twice as long over a few rows as over as many columns, and on AMD processors it leaves AVX-512 unused.
    """
    capability = torch.backends.cpu.get_cpu_capability()
    if capability not in ("AVX2", "AVX512") or not torch.backends.mkldnn.is_available():
        return None
    if "Intel" in torch.cpu.get_capabilities()["cpu_name"]:
        return _transposed if rows in TRANSPOSED_ROWS else None
    return _onednn if capability == "AVX512" or rows <= FEW_ROWS else None


def addmm(onto: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """`onto + left @ right`, rounded once. It may overwrite `onto`, and records no gradient."""
    dtype = compute_dtype(left.dtype, left.device)
    if dtype != left.dtype:
        return addmm(None if onto is None else onto.to(dtype), left.to(dtype), right.to(dtype)).to(left.dtype)
    if left.is_cpu and dtype == torch.float32 and min(right.shape) > THIN and (kernel := float32_kernel(len(left))):
        result = kernel(left, right)
        return result.contiguous() if onto is None else onto.add_(result)
    return torch.mm(left, right) if onto is None else onto.addmm_(left, right)


def mm(left: Tensor, right: Tensor) -> Tensor:
    return addmm(None, left, right)


def float32_mm(left: Tensor, right: Tensor) -> Tensor:
    """left @ right in float32. Only a GPU can give that without first rounding it to the factors' dtype."""
    if left.is_cuda and left.itemsize == 2:
        return torch.mm(left, right, out_dtype=torch.float32)
    return mm(left, right).float()


def float32_bmm(left: Tensor, right: Tensor) -> Tensor:
    """left[i] @ right[i] for each i, without rounding the results to 16 bits."""
    if left.dtype == torch.float32:
        return torch.bmm(left, right)
    if left.is_cuda:
        return torch.bmm(left, right, out_dtype=torch.float32)
    # A CPU has no such call. Factors that came from bfloat16 lose nothing when oneDNN is allowed to narrow them again.
    matmul = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before, matmul.fp32_precision = matmul.fp32_precision, "bf16" if left.dtype == torch.bfloat16 else "ieee"
    try:
        return torch.bmm(left.float(), right.float())
    finally:
        matmul.fp32_precision = before
