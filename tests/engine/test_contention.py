import threading
import time

import pytest
import torch

from lora_ffn.engine import contention


@pytest.mark.skipif(not contention.SCHEDSTAT.exists(), reason="needs Linux")
def test_idle_teams_are_kept_only_while_the_thread_queues_for_a_core(monkeypatch, tmp_path):
    monkeypatch.setattr(contention, "SCHEDSTAT", tmp_path / "schedstat")
    monkeypatch.setattr(contention, "_watch", contention._Watch())
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    before = set(threading.enumerate())

    def teams(second, queued):
        contention.SCHEDSTAT.write_text(f"0 {round(queued * 1e9)} 0")
        with monkeypatch.context() as patch:
            patch.setattr(time, "monotonic", lambda: second)
            contention.yield_if_contended()
        return set(threading.enumerate()) - before

    assert not teams(100, 0.01) and not teams(101, 0.05)
    started = teams(102, 0.55)
    assert started and teams(103, 1.0) == started
    teams(104, 1.01)
    for thread in started:
        thread.join(5)
    assert not teams(105, 1.02)
