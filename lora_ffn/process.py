"""Set up a process of our own for CPU speed. Library calls leave the caller's process alone."""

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
    """Use every core unless the user chose a number, and tune the allocator. Call it before importing torch."""
    # Importing the libraries makes many lasting objects. Collecting among them again and again is slow.
    gc.set_threshold(100_000)
    if _launcher_chose_one_thread():
        cores = psutil.cpu_count(logical=False) or 1
        if hasattr(os, "sched_getaffinity"):
            cores = min(cores, len(os.sched_getaffinity(0)))
        os.environ["OMP_NUM_THREADS"] = str(max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))
    # A thread that spins for milliseconds while it waits starves the threads of a second run, and then its own.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "3000")
        os.environ.setdefault("KMP_BLOCKTIME", "0")
    if os.path.isdir("/sys/kernel/mm/transparent_hugepage"):
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # PyTorch then asks for huge pages for large tensors
    # oneDNN builds a kernel for each shape, and few shapes outlive their pass. Its two caches would grow by a gigabyte.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "192")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "1")
    if platform.libc_ver()[0] == "glibc":
        # By default each large tensor is mapped afresh, and pays for its page faults again at every step.
        trim_threshold, mmap_threshold = -1, -3
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 2**31 - 1)
        mallopt(mmap_threshold, 2**28)
