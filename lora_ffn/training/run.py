"""The training loop that `train` and `compare` share: steps, evaluations and checkpoints."""

import logging
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from lora_ffn.engine.base import Abandoned
from lora_ffn.rewards.reward import RewardError
from lora_ffn.runs.log import Step, best_step, evaluations_since_best
from lora_ffn.runs.rollouts import append_rollouts, rewind_rollouts
from lora_ffn.training.checkpoints import save_checkpoint
from lora_ffn.training.job import Job
from lora_ffn.training.loop import Trainer, TrainerState
from lora_ffn.training.stopping import Interrupted

OnStep = Callable[[Step], object]


def train(
    job: Job,
    trainer: Trainer,
    folder: Path,
    base: dict[str, Any],
    watchers: Sequence[OnStep],
    *,
    pause_at: int | None = None,
) -> None:
    """Step until the schedule or the patience is spent. `base` is the record's; `watchers` run on the main process.

    A run that is to `pause_at` a step ends with a checkpoint there, and leaves all evaluation to its caller.
    """
    config, log, last = job.config, trainer.log, pause_at or trainer.schedule.steps
    saved_at = time.monotonic()
    warned: dict[str, str] = {}

    def due(every: int | None, number: int) -> bool:
        return number % every == 0 if every else False

    def save(state: TrainerState) -> None:
        if state.log:  # the engine's options change when it recovers from a lack of memory
            save_checkpoint(folder, job, trainer, job.record(trainer, base), state)

    if job.world.is_main:
        rewind_rollouts(folder, len(log))
    while len(log) < last and not (config.patience and evaluations_since_best(log) >= config.patience):
        number = len(log) + 1
        evaluates = bool(trainer.held_out and not pause_at) and (number == last or due(config.eval_every, number))
        # A step is complete only with its evaluation, so a signal during that goes back to before the update.
        before = trainer.state() if evaluates and job.world.is_main else None
        try:
            trainer.step()
            if evaluates:
                log[-1] = log[-1].evaluated(trainer.held_out_figures())
        except Abandoned:
            job.world.from_main(partial(save, before or trainer.state()))
            raise Interrupted.after(number - 1, folder) from None
        except RewardError as error:
            job.world.from_main(partial(save, before or trainer.state()))
            saved = f" Step {number - 1} is saved: fix it, and continue with --resume." * (number > 1)
            raise RewardError(f"{error}{saved}") from error.__cause__
        if job.world.is_main:
            append_rollouts(folder, number, trainer.rollouts)
            is_best = evaluates and config.keep == "best" and best_step(log) == number
            is_old = time.monotonic() - saved_at > 60 * config.save_minutes
            if due(config.save_every, number) or number == pause_at or (number < last and (is_best or is_old)):
                save(trainer.state())
                saved_at = time.monotonic()
            for watcher in watchers:
                watcher(log[-1])
        for key, warning in job.objective.watch(log, config, trainer.finished).items():
            if key not in warned and job.world.is_main:
                logging.getLogger(__name__).warning(warned.setdefault(key, warning))
