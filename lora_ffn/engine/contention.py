"""Keep two runs on the same cores from starving each other.

A waiting OpenMP thread spins for milliseconds. That is a tenth faster on free cores, and several times slower on shared
ones. GNU's OpenMP reads its settings only once, but it stops spinning whenever it has more threads than there are
CPUs. So for as long as this thread has to queue for a core, idle teams of threads are kept beside it.
"""

import os
import threading
import time
from pathlib import Path

import torch

SCHEDSTAT = Path("/proc/thread-self/schedstat")  # Linux: the nanoseconds spent running, then queueing
SECONDS_BETWEEN_LOOKS = 0.5
CONTENDED = 0.15  # share of the time spent queueing


class _Watch(threading.local):
    looked_at = queued = 0.0
    release: threading.Event | None = None


_watch = _Watch()


def yield_if_contended() -> None:
    now, threads = time.monotonic(), torch.get_num_threads()
    if now - _watch.looked_at < SECONDS_BETWEEN_LOOKS or threads == 1 or not SCHEDSTAT.exists():
        return
    queued = int(SCHEDSTAT.read_text().split()[1]) / 1e9
    contended = queued - _watch.queued > CONTENDED * (now - _watch.looked_at)
    _watch.looked_at, _watch.queued = now, queued
    if contended and not _watch.release:
        _watch.release = threading.Event()
        for _ in range(len(os.sched_getaffinity(0)) // (threads - 1)):
            threading.Thread(target=_idle_team, args=[_watch.release], daemon=True).start()
    elif _watch.release and not contended:
        _watch.release.set()
        _watch.release = None


def _idle_team(release: threading.Event) -> None:
    torch.ones(2**17).sum()  # large enough to run in parallel, which gives this thread a team of its own
    release.wait()
