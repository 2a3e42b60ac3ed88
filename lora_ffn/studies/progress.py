"""What a study shows while it runs: its plan, each trial's outcome, and the time that it expects to take."""

import time
from dataclasses import dataclass
from functools import cached_property

import rich.progress

from lora_ffn.runs.log import Step
from lora_ffn.studies import search
from lora_ffn.studies.trials import Study, Trial, read_trial
from lora_ffn.studies.variants import Variant
from lora_ffn.training.display import DEMO, Display, advance, progress_bar

FORWARD_SHARE = 0.5  # of a row's training time; frozen weights make the backward pass about as dear as the forward
SECONDS_BETWEEN_LINES = 60


@dataclass
class Progress:
    display: Display
    study: Study
    variants: list[Variant]
    processes: int
    next_line: float = 0.0

    def plan(self, metrics: list[str]) -> None:
        first = self.variants[0]
        data = first.job.data
        self.display.show(
            {
                "Model": first.job.config.model or "a loaded model",
                **({"Data": DEMO} if data.demo else {}),
                "Rows": f"{len(data.train):,} to train on, {len(first.validation):,} for validation, "
                f"{len(first.test):,} to test by {', '.join(metrics)}",
                "Variants": ", ".join(f"{v.name} ({v.job.plan.trainable:,})" for v in self.variants),
                "Trials": f"{first.job.schedule.steps:,} steps; lr {', '.join(f'{lr:g}' for lr in first.lrs)}; "
                f"seeds {', '.join(map(str, self.study.seeds))}",
                "Output": str(self.study.folder),
            }
        )

    def on_step(self, step: Step) -> None:
        if (left := advance(self._bar)) and time.monotonic() >= self.next_line:
            self.display.show({"Time": f"about {left} left"})
            self.next_line = time.monotonic() + SECONDS_BETWEEN_LINES

    def on_trial(self, trial: Trial) -> None:
        if trial.status == "diverged":
            outcome = "diverged"
        elif trial.status == "finished":
            advance(self._bar, _test_steps(next(one for one in self.variants if one.name == trial.variant)))
            outcome = ", ".join(f"{name} {value:.4g}" for name, value in trial.scores.items())
        else:
            loss = list(trial.choosing_loss.values())[-1]
            figure = f"reward {0 - loss:.4g}" if self.study.rewards else f"loss {loss:.4g}"
            outcome = f"validation {figure} at step {len(trial.log)}"
        self.display.show({"Trial": f"{trial.variant}, lr {trial.lr:g}, seed {trial.seed}: {outcome}"})

    @cached_property  # counted at the first step, when --overwrite has cleared the earlier trials away
    def _bar(self) -> rich.progress.Progress:
        steps = sum(self._steps_left(variant, seed) for variant in self.variants for seed in self.study.seeds)
        return progress_bar(steps / self.processes)

    def _steps_left(self, variant: Variant, seed: int) -> float:
        trials = [read_trial(self.study.folder, variant.name, lr, seed) for lr in variant.lrs]
        if any(trial.status == "finished" for trial in trials):
            return 0
        steps = variant.job.schedule.steps
        losers = search.extra_steps(len(variant.lrs), steps) if seed == self.study.first_seed else 0
        return steps + losers + _test_steps(variant) - sum(len(trial.log) for trial in trials)


def _test_steps(variant: Variant) -> float:
    """The training steps that take as long as a forward pass over the test rows."""
    return FORWARD_SHARE * len(variant.test) / variant.job.config.batch_size
