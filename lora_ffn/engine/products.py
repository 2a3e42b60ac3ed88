"""Matrix products, each through the best kernel that PyTorch has for the hardware."""

from functools import cache, lru_cache

import torch
from torch import Tensor

from lora_ffn.model.hardware import has_bfloat16


@cache
def compute_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """The dtype in which to multiply.

    PyTorch emulates 16-bit products up to a hundred times slower on a CPU that lacks them. Widening the factors
    and rounding the result once gives what 16-bit hardware gives, which also accumulates in float32.
    """
    native = device.type != "cpu" or (dtype == torch.bfloat16 and has_bfloat16(device))
    return dtype if native or dtype.itemsize > 2 else torch.float32


@lru_cache(maxsize=256)
def prefers_onednn(inner: int, columns: int) -> bool:
    """Whether to multiply float32 by an [inner, columns] matrix through oneDNN, instead of PyTorch's default, MKL.

    MKL leaves AVX-512 unused on AMD processors. With AVX2 it falls behind only on a matrix as wide as a head.
    """
    kind = torch.backends.cpu.get_cpu_capability() if torch.backends.mkldnn.is_available() else None
    return min(inner, columns) > 64 and (kind == "AVX512" or (kind == "AVX2" and columns > 16 * inner))


def product(left: Tensor, right: Tensor, onto: Tensor | None = None) -> Tensor:
    """`onto + left @ right`, rounded once. It may overwrite `onto`, and records no gradient."""
    wide = compute_dtype(left.dtype, left.device)
    if wide != left.dtype:
        return product(left.to(wide), right.to(wide), None if onto is None else onto.to(wide)).to(left.dtype)
    if left.is_cpu and wide == torch.float32 and prefers_onednn(*right.shape):
        result = torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")
        return result if onto is None else result.add_(onto)
    return left @ right if onto is None else onto.addmm_(left, right)
