"""Work through a study's trials.

Processes share the work through file locks alone, so a slow one holds nobody up and a killed one leaves no claim.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from lora_ffn.config.model import ModelOptions
from lora_ffn.experiments.trials import TRIALS, Bench, Trials, folder_name
from lora_ffn.experiments.variants import Variant, key_of
from lora_ffn.training.job import Job, load_base

SECONDS_BETWEEN_TRIES = 0.5


def run_trials(bench: Bench, variants: list[Variant]) -> dict[str, float | None]:
    """Returns each variant's rate, or None where all diverge, once every trial has ended on some process."""
    seeds = dict.fromkeys([bench.first_seed, *bench.config.all_seeds])
    waiting = [(variant, seed) for seed in seeds for variant in variants]
    rates: dict[str, float | None] = {}
    while waiting:
        for variant, seed in waiting:
            if seed != bench.first_seed and variant.name not in rates:
                continue
            with suppress(Timeout), _lock(bench.folder, variant, seed), Trials(bench, variant, seed) as trials:
                if seed == bench.first_seed:
                    ranked = bench.search.rank(variant.lrs, variant.job.schedule.steps, trials.choosing_loss)
                    rates[variant.name] = next(filter(trials.finishes, ranked), None)
                elif lr := rates[variant.name]:
                    trials.finishes(lr)
                trials.remove_checkpoints()
                waiting = [task for task in waiting if (task[0].name, task[1]) != (variant.name, seed)]
                break
        else:
            time.sleep(SECONDS_BETWEEN_TRIES)
    return rates


def base_loader(loaded: Any) -> Callable[[Job], Any]:
    """Gives each job its base, loading it once unless variants differ in it. One is held at a time."""
    held: dict[str, Any] = {}

    def base_for(job: Job) -> Any:
        if (key := key_of(job.config, ModelOptions)) not in held:
            held.clear()
            held[key] = load_base(job) if loaded is None else loaded
        return held[key]

    return base_for


def _lock(study: Path, variant: Variant, seed: int) -> FileLock:
    return FileLock(study / TRIALS / ".locks" / f"{folder_name(variant.name)}-seed{seed}", timeout=0)
