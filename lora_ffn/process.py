"""Settings of the whole process that decide the speed on a CPU."""

import ctypes
import gc
import os
import platform

import psutil


def _launcher_chose_one_thread() -> bool:
    """`accelerate launch` and `torchrun` set OMP_NUM_THREADS=1 when the user has set nothing."""
    launched = "ACCELERATE_MIXED_PRECISION" in os.environ or "TORCHELASTIC_RUN_ID" in os.environ
    if not launched or os.environ.get("OMP_NUM_THREADS") != "1":
        return False
    try:
        launcher = psutil.Process(os.getppid())
        asked = any(word.replace("-", "_").startswith("__num_cpu_threads") for word in launcher.cmdline())
        return not asked and "OMP_NUM_THREADS" not in launcher.environ()
    except psutil.Error:
        return False


def tune_process() -> None:
    """For a process of our own: every core unless the user chose a number. Call it before importing torch."""
    # Importing the libraries makes many lasting objects. Collecting among them again and again is slow.
    gc.set_threshold(100_000)
    if _launcher_chose_one_thread():
        cores = psutil.cpu_count(logical=False) or 1
        if hasattr(os, "sched_getaffinity"):
            cores = min(cores, len(os.sched_getaffinity(0)))
        os.environ["OMP_NUM_THREADS"] = str(max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))
    if os.path.isdir("/sys/kernel/mm/transparent_hugepage"):
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # PyTorch then asks for huge pages for large tensors


def tune_memory() -> None:
    """For any process that runs a model. oneDNN reads its variables at its first product."""
    # oneDNN builds a kernel for each shape, and few shapes outlive their pass. Its two caches would grow by a gigabyte.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "192")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "1")
    if platform.libc_ver()[0] == "glibc":
        # By default each large tensor is mapped afresh, and pays for its page faults again at every step.
        trim_threshold, mmap_threshold = -1, -3
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 2**31 - 1)
        mallopt(mmap_threshold, 2**28)
