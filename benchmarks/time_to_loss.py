"""Time lora_ffn with its defaults and an expert's PEFT loop at its best rate, from launch to the same held-out loss.

    python benchmarks/time_to_loss.py --data train.jsonl --steps 40 --peer-steps 60 --peer-lr 6e-3 --picture loss.png

optimizer.py finds the rate and the lengths. docs/optimizer.md has the method.
"""

import json
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import checkout
from matplotlib.figure import Figure
from options import Benchmark, Workload
from pydantic import PositiveFloat, PositiveInt
from training import ALLOCATOR, HERE, execute

from lora_ffn import LoraFfnError, TrainConfig
from lora_ffn.cli.flags import parse
from lora_ffn.config.data import DataOptions
from lora_ffn.config.model import ModelOptions
from lora_ffn.runs import read_run


class TimeToLoss(DataOptions, ModelOptions):
    """Time lora_ffn with its defaults and an expert's PEFT loop at its best rate, to the same held-out loss."""

    steps: PositiveInt = 40
    """lora_ffn's --max-steps."""
    peer_steps: PositiveInt = 60
    peer_lr: PositiveFloat = 6e-3
    """The peak of the peer's warm-up and cosine decay."""
    peer_attention: str = Benchmark().peer_attention
    """As in training.py."""
    pack_tokens: PositiveInt | None = None
    """As in training.py."""
    picture: str | None = None
    """Draw loss against seconds in this file."""

    @property
    def shared(self) -> dict[str, Any]:
        return self.model_dump(include=set(TrainConfig.model_fields), exclude_unset=True)


@dataclass(frozen=True)
class Run:
    ends: list[float]  # of each step, in seconds since launch
    losses: list[float]  # of each step's rows, before its update
    seconds: float  # from launch to exit
    held_out: float


def time_ours(options: TimeToLoss, folder: Path) -> Run:
    config, log, ends = folder / "ours.yaml", folder / "ours" / "metrics.jsonl", list[float]()
    config.write_text(json.dumps(options.shared | {"max_steps": options.steps, "output": str(log.parent)}), "utf-8")
    command = [sys.executable, "-m", "lora_ffn", "train", "--config", str(config)]
    with ThreadPoolExecutor(1) as pool:
        start, process = time.perf_counter(), pool.submit(execute, command, {"LORA_FFN_CACHE": str(folder / "cache")})
        while not process.done():
            time.sleep(0.1)
            logged = log.read_bytes().count(b"\n") if log.exists() else 0
            ends += [time.perf_counter() - start] * (logged - len(ends))
    _, seconds = process.result()
    losses = [json.loads(line)["loss"] for line in log.read_bytes().splitlines()]
    return Run(ends, losses, seconds, read_run(log.parent).results["eval_loss"])


def time_peer(options: TimeToLoss, folder: Path) -> Run:
    """Its rows are tokenized and its adapter is scored off the clock. They are lora_ffn's rows, in the same order."""
    from safetensors.torch import load_file

    from lora_ffn.distributed.world import join_world
    from lora_ffn.loading.arguments import Given
    from lora_ffn.training.job import load_base, open_trainer, plan_job

    config = TrainConfig(**options.shared, optimizer="adamw", lr=options.peer_lr, max_steps=options.peer_steps)
    job, numbers = plan_job(config, join_world(), Given()), range(1, options.peer_steps + 1)
    steps = [[example for row in job.schedule.rows(n) for example in job.data.train[row]] for n in numbers]
    (folder / "examples.json").write_text(json.dumps(steps, default=asdict), "utf-8")
    work = Workload(
        model=options.model,
        adapter=str(folder / "adapter"),
        rows="",
        examples=str(folder / "examples.json"),
        tokens=[],
        dtype=job.config.dtype,
        hardware="",
        lrs=[job.schedule.lr(n) for n in numbers],
    )
    tuning = Benchmark(**options.model_dump(include={"peer_attention", "pack_tokens"}))
    with open_trainer(job, load_base(job)) as (trainer, _):
        trainer.model.save_pretrained(work.adapter)
        task = json.dumps(["peft-loop", tuning.model_dump(), asdict(work), str(folder / "peer")])
        start = time.perf_counter()  # the clock is the system's, so the peer's readings can be set against it
        stdout, seconds = execute([sys.executable, str(HERE / "peers.py"), task], ALLOCATOR)
        trainer.load_adapter(load_file(folder / "peer" / "adapter_model.safetensors"))
        ends, losses, _ = json.loads(stdout.splitlines()[-1])
        return Run([end - start for end in ends], losses, seconds, trainer.evaluate())


def draw(path: str, runs: dict[str, Run]) -> None:
    figure = Figure(figsize=(6, 3), layout="constrained")
    axes = figure.subplots()
    for name, run in runs.items():
        [line] = axes.plot(run.ends, run.losses, linewidth=1, label=name)
        axes.plot(run.seconds, run.held_out, "o", color=line.get_color())
        label = f"{run.held_out:.3f}\n{run.seconds:.0f} s"
        axes.annotate(label, (run.seconds, run.held_out), (0, 22), textcoords="offset points", ha="center")
    axes.plot([], [], "o", color="gray", label="held-out loss, at exit")
    axes.set(xlabel="seconds since launch", ylabel="loss of each step's rows")
    axes.set_xlim(0, 1.12 * max(run.seconds for run in runs.values()))
    axes.margins(y=0.1)
    axes.grid(alpha=0.3)
    axes.legend(loc="upper right")
    figure.savefig(path, dpi=110)


def main() -> None:
    options = parse(TimeToLoss, sys.argv[1:], "time_to_loss.py")
    if not options.eval_fraction and not options.eval_data:
        raise LoraFfnError("The comparison needs held-out rows. Pass --eval-data, or raise --eval-fraction.")
    with tempfile.TemporaryDirectory() as folder:
        ours, peer = time_ours(options, Path(folder)), time_peer(options, Path(folder))
    runs = {"lora_ffn, defaults": ours, f"PEFT loop, AdamW at {options.peer_lr:g}": peer}
    for name, run in runs.items():
        print(
            f"{name:<28}{len(run.ends):>4} steps  held-out loss {run.held_out:.4f}  "
            f"first step at {run.ends[0]:.1f} s, last at {run.ends[-1]:.1f} s, exit at {run.seconds:.1f} s"
        )
    if options.picture:
        draw(options.picture, runs)
    if ours.held_out > peer.held_out:
        sys.exit("lora_ffn did not reach the peer's loss, so the times cannot be compared. Raise --steps.")
    print(f"lora_ffn is there {peer.seconds / ours.seconds:.2f}x sooner.")


if __name__ == "__main__":
    checkout.run(main)
