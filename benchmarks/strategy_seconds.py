"""Time the steps of strategies.py's adapters. They take turns, so a machine's changes of speed fall on all alike."""

from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

from strategy_results import Run

from lora_ffn import TrainConfig

STEPS = 7  # timed, after the one that calibrates


def step_seconds(runs: Iterable[Run], train: Path) -> dict[str, list[float]]:
    """By adapter. All train on the same rows at each step."""
    from lora_ffn.distributed.world import join_world
    from lora_ffn.loading.arguments import Given
    from lora_ffn.training.job import load_base, open_trainer, plan_job

    with ExitStack() as stack:
        trainers = {}
        for run in {run.adapter: run for run in runs}.values():
            config = TrainConfig(
                **{"model": run.model, "dtype": "float32", "data": [str(train)], "eval_fraction": 0},
                **{"strategy": run.strategy, "rank": run.rank, "alpha": 2 * run.rank},
                **{"max_steps": 1 + STEPS, "batch_size": run.batch_size},
            )
            job = plan_job(config, join_world(), Given())
            trainers[run.adapter] = stack.enter_context(open_trainer(job, load_base(job)))[0]
        for _ in range(1 + STEPS):
            for trainer in trainers.values():
                trainer.step()
        return {name: [round(step.seconds, 3) for step in trainer.log[1:]] for name, trainer in trainers.items()}
