"""Held-out loss of the default optimizer against AdamW at each of several rates, each on its own full schedule.

    python benchmarks/optimizer.py --data train.jsonl --max-steps 60 --adamw-lrs 1.5e-3 3e-3 6e-3 1.2e-2

It takes the options of `lora-ffn train`. docs/optimizer.md has the method.
"""

import json
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from statistics import mean, median
from typing import Any

import checkout
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from lora_ffn import TrainConfig
from lora_ffn.cli.flags import parse
from lora_ffn.process import tune_process


class Benchmark(TrainConfig):
    """Held-out loss of the default optimizer against AdamW at each of several rates."""

    adamw_lrs: list[PositiveFloat] = [1.5e-3, 3e-3, 6e-3, 1.2e-2]  # noqa: RUF012
    """The best should not be at an end."""
    default_steps: list[PositiveInt] = []  # noqa: RUF012
    """Lengths at which to run the default optimizer, such as --max-steps and two thirds of it."""
    seeds: list[NonNegativeInt] = [0, 1]  # noqa: RUF012
    """All share the held-out rows."""
    results: str | None = None
    """A JSONL file that gains a line for each run. Runs that it already holds are not repeated."""


@dataclass
class Timed:
    """A function that notes the CPU time of each call, which says nothing about a GPU."""

    function: Callable[[], object]
    seconds: list[float] = field(default_factory=list)

    def __call__(self) -> None:
        start = time.process_time()
        self.function()
        self.seconds.append(time.process_time() - start)


def main() -> None:
    options = parse(Benchmark, sys.argv[1:], "optimizer.py")
    tune_process()
    from lora_ffn.distributed.world import join_world
    from lora_ffn.loading.arguments import Given
    from lora_ffn.training.drift import drift
    from lora_ffn.training.job import load_base, open_trainer, plan_job

    def job_for(changes: dict[str, Any]) -> Any:
        stated = options.model_dump(include=set(TrainConfig.model_fields), exclude_unset=True)
        return plan_job(TrainConfig(**stated | changes, split_seed=0), join_world(), Given())

    base = cache(lambda: load_base(job_for({})))

    def measure(job: Any) -> dict[str, float]:
        with open_trainer(job, base()) as (trainer, _):
            step, update = Timed(trainer.step), Timed(trainer.optimizer.step)
            trainer.optimizer.step = update  # type: ignore[method-assign, assignment]
            while not trainer.finished:
                step()
            usual = median(step.seconds)
            figures = {"loss": trainer.evaluate(), "drift": drift(trainer.model, job.data.tokenizer)}
            figures |= {"update_share": median(update.seconds) / usual, "start_steps": step.seconds[0] / usual - 1}
            return {name: round(value, 4) for name, value in figures.items()}

    setting = {"data": [Path(name).parent.name for name in options.data]}
    setting |= options.model_dump(include={"model", "strategy", "rank", "alpha", "batch_size", "max_eval_rows"})
    runs = [{"optimizer": "adamw", "lr": lr, "max_steps": options.max_steps} for lr in options.adamw_lrs]
    runs += [{"optimizer": "muon", "max_steps": steps} for steps in options.default_steps]
    path = Path(options.results) if options.results else None
    found: dict[str, list[Any]] = defaultdict(list)
    for changes in (run | {"seed": seed} for seed in options.seeds for run in runs):
        job = job_for(changes)
        run = setting | changes | {"lr": job.config.lr}
        stored = map(json.loads, path.read_bytes().splitlines()) if path and path.exists() else ()
        if not (line := next((line for line in stored if line["run"] == run), None)):
            line = {"run": run} | measure(job)
            if path:
                with path.open("a", encoding="utf-8") as file:
                    file.write(json.dumps(line) + "\n")
        found[f"{run['optimizer']} at {run['lr']:g}, {run['max_steps']} steps"].append(line)
    for name, lines in found.items():
        losses = [line["loss"] for line in lines]
        print(f"{name:<34}loss {mean(losses):.4f} {losses}  drift {mean(line['drift'] for line in lines):.3f}")


if __name__ == "__main__":
    checkout.run(main)
