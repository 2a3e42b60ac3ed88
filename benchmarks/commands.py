"""Time each command as a whole process and as a call in a warm Python process, on some rows and on ten times as many.

python benchmarks/commands.py --data test.csv --prompt-column mr --completion-column ref
"""

import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import chdir, suppress
from pathlib import Path
from typing import Any

import checkout  # noqa: F401
from pydantic import PositiveInt

import lora_ffn
from lora_ffn.cli.flags import parse
from lora_ffn.config.data import FormatOptions, SourceOptions
from lora_ffn.config.model import ModelOptions

Job = tuple[str, Callable[..., Any], dict[str, Any]]  # the command, the function that it calls, and their options


class Commands(FormatOptions, SourceOptions):
    """Time each command from the shell and from Python, on some rows and on ten times as many."""

    model: str = ModelOptions().model
    rows: PositiveInt = 8
    """The small input, drawn at random from --data. Training takes it as one step."""
    only: list[str] | None = None
    """The jobs to time, by their names in the report."""


class Stop(Exception):
    pass


def jobs(options: Commands, data: str, run: str, stopped: str) -> dict[str, Job]:
    """Every job runs in an empty folder. `run` is a finished run, and `stopped` lacks only its last step."""
    source = {"model": options.model, "data": data}
    train = source | {"batch_size": options.rows, "epochs": 1, "eval_fraction": 0, "samples": 0}
    study = {"eval_fraction": 0.3, "strategies": ["gate_up", "minimal"], "seeds": [0], "lrs": [1e-3]}
    tuned = {"target": run, "data": data}
    merge, export = (
        lambda target, call=call, **rest: call(target, **rest) for call in (lora_ffn.merge, lora_ffn.export)
    )
    return {
        "data": ("data", lora_ffn.preview_data, source | {"eval_fraction": 0}),
        "train": ("train", lora_ffn.finetune, train),
        "resume": ("train", lora_ffn.finetune, train | {"output": stopped, "resume": True}),
        "nf4": ("train", lora_ffn.finetune, train | {"quantize": "nf4"}),
        "dora": ("train", lora_ffn.finetune, train | {"dora": True}),
        "dropout": ("train", lora_ffn.finetune, train | {"dropout": 0.1}),
        "eval": ("eval", lora_ffn.evaluate, tuned),
        "generate": ("generate", lora_ffn.generate, tuned | {"max_new_tokens": 32}),
        "inspect": ("inspect", lora_ffn.inspect, tuned | {"limit": 10 * options.rows, "output": "picture.png"}),
        "compare": ("compare", lora_ffn.compare, train | study),
        "merge": ("merge", merge, {"target": run, "output": "merged"}),
        "export": ("export", export, {"target": run, "gguf": "adapter.gguf"}),
    }


def from_shell(command: str, function: Callable[..., Any], options: dict[str, Any]) -> None:
    Path("options.yaml").write_text(json.dumps(options), encoding="utf-8")
    words = [sys.executable, "-m", "lora_ffn", command, "--config", "options.yaml"]
    if (done := subprocess.run(words, capture_output=True, encoding="utf-8")).returncode:
        raise lora_ffn.LoraFfnError(f"{command} failed:\n{done.stderr[-2000:]}")


def from_python(command: str, function: Callable[..., Any], options: dict[str, Any]) -> None:
    function(**options, **{"quiet": True} if command in ("train", "compare") else {})


def train_until_last_step(options: dict[str, Any], steps: int, output: Path) -> None:
    def stop(step: Any) -> None:
        if step.step >= steps - 1:
            raise Stop

    with suppress(Stop):
        lora_ffn.finetune(**options, output=output, save_every=max(1, steps - 1), on_step=stop, quiet=True)


def measure(options: Commands, folder: Path) -> None:
    from lora_ffn.data.prepare import read_conversations

    rows = [json.dumps({"messages": chat.messages}) + "\n" for chat in read_conversations(options)]
    random.Random(0).shuffle(rows)
    data, run, saved, stopped = (folder / name for name in ("rows.jsonl", "run", "saved", "stopped"))
    table = jobs(options, str(data), str(run), str(stopped))
    for scale in (1, 10):
        data.write_text("".join(rows[: scale * options.rows]), encoding="utf-8")
        if scale == 1:
            lora_ffn.finetune(**table["train"][2], output=run, quiet=True)
        for name in options.only or table:
            if scale > 1 and "data" not in table[name][2]:
                continue
            if name == "resume":
                shutil.rmtree(saved, ignore_errors=True)
                train_until_last_step(table["train"][2], scale, saved)
            seconds = []
            for interface in (from_shell, from_python):
                if name == "resume":
                    shutil.rmtree(stopped, ignore_errors=True)
                    shutil.copytree(saved, stopped)
                with tempfile.TemporaryDirectory() as empty, chdir(empty):
                    os.environ["LORA_FFN_CACHE"] = str(Path(empty, "cache"))
                    start = time.perf_counter()
                    interface(*table[name])
                    seconds.append(time.perf_counter() - start)
            print(f"{name:<10}{scale * options.rows:>6} rows  shell {seconds[0]:6.1f} s  Python {seconds[1]:6.1f} s")


if __name__ == "__main__":
    try:
        with tempfile.TemporaryDirectory() as scratch:
            measure(parse(Commands, sys.argv[1:], "commands.py"), Path(scratch))
    except lora_ffn.LoraFfnError as error:
        sys.exit(f"error: {error}")
