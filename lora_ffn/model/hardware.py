"""What the machine can do: its accelerator, its number formats and its free memory."""

import ctypes
import platform
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache
from pathlib import Path

import psutil
import torch

CGROUP = Path("/sys/fs/cgroup")
# The limit, the use, and the fields of memory.stat for file cache that the kernel can drop. Version 2, then 1.
_CGROUP_FILES = [
    ("memory.max", "memory.current", ("inactive_file", "active_file")),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", ("total_inactive_file", "total_active_file")),
]


def default_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def has_bfloat16(device: torch.device | str) -> bool:
    """Whether the device multiplies bfloat16 natively. Emulation works too, but is far slower than float32."""
    device = torch.device(device)
    if device.type == "cuda":
        return torch.version.hip is not None or torch.cuda.get_device_capability(device)[0] >= 8
    if device.type == "cpu":
        return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return False


@cache
def has_int8(device: torch.device) -> bool:
    """Whether PyTorch has a fast product of int8 matrices there."""
    if device.type == "cuda":
        return torch.version.hip is None and has_bfloat16(device)
    return device.type == "cpu" and torch.cpu._is_vnni_supported()


def int8_pays(device: torch.device) -> bool:
    """Whether it is faster even with the rounding of its factors. AMX multiplies bfloat16 too quickly for that."""
    return device.type == "cpu" and has_int8(device) and not torch.cpu._is_amx_tile_supported()


def free_memory(device: torch.device | str) -> int:
    """The bytes that this process can still allocate on the device, within a container's limit."""
    device = torch.device(device)
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if device.type == "mps":
        return max(0, torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory())

    free = psutil.virtual_memory().available
    for limit, used, droppable in _CGROUP_FILES:
        with suppress(OSError, ValueError):  # no such cgroup, or its limit is "max"
            stat = dict(line.split() for line in (CGROUP / limit).with_name("memory.stat").read_text().splitlines())
            held = int((CGROUP / used).read_text()) - sum(int(stat.get(field, 0)) for field in droppable)
            free = min(free, max(0, int((CGROUP / limit).read_text()) - held))
    return free


def fork_rng(device: torch.device) -> AbstractContextManager[None]:
    """Put the CPU's and the device's generators back afterwards."""
    return torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)


@contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    """Draw random numbers that depend only on `seed`, and leave the caller's generators as they were."""
    with fork_rng(device):
        torch.default_generator.manual_seed(seed)
        if device.type != "cpu":
            torch.get_device_module(device).manual_seed(seed)
        yield


def is_out_of_memory(error: Exception) -> bool:
    """Only CUDA's allocator has an exception of its own. MPS's and the CPU's raise a plain `RuntimeError`."""
    said = any(words in str(error) for words in ("out of memory", "can't allocate memory", "not enough memory"))
    return said or isinstance(error, torch.OutOfMemoryError)


def release_cached_memory(device: torch.device) -> None:
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()


def release_freed_memory() -> None:
    """Hand back to the system what glibc's allocator holds but nothing uses."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def peak_memory(device: torch.device | str) -> int:
    """The most bytes held so far: by tensors on a CUDA device, and elsewhere by this whole process."""
    if torch.device(device).type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
