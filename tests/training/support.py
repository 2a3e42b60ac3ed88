"""Rows, comparisons and child processes for the training tests."""

import json
import multiprocessing
import os
import socket
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from lora_ffn import LoraFfnError, finetune


def sums(count, start=0):
    """Rows of different lengths, so that a mean over rows differs from a mean over tokens."""
    return [{"prompt": f"{i}+{i}?", "completion": f"{2 * i}" + "!" * (i % 5)} for i in range(start, start + count)]


def adapter_of(folder):
    return load_file(Path(folder) / "adapter_model.safetensors")


def log_of(folder):
    """metrics.jsonl without its timings."""
    lines = (Path(folder) / "metrics.jsonl").read_text().splitlines()
    return [{key: value for key, value in json.loads(line).items() if key != "seconds"} for line in lines]


def files_of(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"}


def assert_identical(folder, reference):
    assert log_of(folder) == log_of(reference)
    torch.testing.assert_close(adapter_of(folder), adapter_of(reference), rtol=0, atol=0)


def assert_close(folder, reference):
    for line, expected in zip(log_of(folder), log_of(reference), strict=True):
        assert line == pytest.approx(expected, rel=1e-4)
    assert distance(adapter_of(folder), adapter_of(reference)) < 1e-4


def distance(weights, reference):
    """The largest relative error of a matrix. AdamW magnifies the rounding of single near-zero gradients."""
    assert weights.keys() == reference.keys()
    return max(float((weights[name] - value).norm() / value.norm()) for name, value in reference.items())


class Crash(Exception):
    pass


def crash_at(number):
    def on_step(step):
        if step.step == number:
            raise Crash

    return on_step


def start(target, *args, **kwargs):
    """A child forked from a server that has imported torch already, which makes it cheap."""
    if sys.platform != "linux":
        pytest.skip("needs fork, POSIX signals and the lo interface")
    context = multiprocessing.get_context("forkserver")
    preloaded = ["training.finetune", "runs.curve", "distributed.sharding"]
    context.set_forkserver_preload([__name__, *(f"lora_ffn.{name}" for name in preloaded)])
    process = context.Process(target=target, args=args, kwargs=kwargs, daemon=True)
    process.start()
    return process


def wait(*processes):
    """Their exit codes. None means that one hung."""
    for process in processes:
        process.join(120)
    codes = [process.exitcode for process in processes]
    for process in processes:
        process.kill()
    return codes


def train_in_child(options, environment=None, prepare=None, errors=None):
    os.environ.update(environment or {})
    torch.set_num_threads(1)
    options = {"quiet": True} | options
    if prepare:
        prepare(options)
    try:
        finetune(**options)
    except LoraFfnError as error:
        if errors:
            Path(errors).write_text(str(error))
        sys.exit(f"error: {error}")


def two_ranks(options, scratch, prepare=None, **environment):
    """Train on two CPU processes that meet on the loopback interface. Returns their exit codes and errors."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}
    environment |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "ACCELERATE_USE_CPU": "true"}
    errors = [scratch / f"error-{rank}" for rank in (0, 1)]
    places = [environment | {"RANK": rank, "LOCAL_RANK": rank} for rank in "01"]
    codes = wait(*(start(train_in_child, options, places[rank], prepare, errors[rank]) for rank in (0, 1)))
    return codes, [path.read_text() if path.exists() else "" for path in errors]
