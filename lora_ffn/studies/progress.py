"""What a study shows while it runs: its plan, each trial's outcome, and the time that it expects to take."""

import time
from datetime import timedelta
from pathlib import Path

from lora_ffn.runs.log import Step
from lora_ffn.studies import search
from lora_ffn.studies.trials import Trial, read_trial
from lora_ffn.studies.variants import Variant
from lora_ffn.training.display import Display

FORWARD_SHARE = 0.5  # of a row's training time; frozen weights make the backward pass about as dear as the forward
SECONDS_BETWEEN_LINES = 60


class Progress:
    def __init__(
        self,
        display: Display,
        folder: Path,
        variants: list[Variant],
        first_seed: int,
        seeds: list[int],
        processes: int,
    ) -> None:
        self.display, self.folder, self.variants, self.processes = display, folder, variants, processes
        self.first_seed = first_seed
        self.seeds = list(dict.fromkeys([first_seed, *seeds]))
        self.step_seconds: list[float] = []
        self.score_seconds: float | None = None
        self.next_line = 0.0

    def plan(self, metrics: list[str]) -> None:
        first = self.variants[0]
        data = first.job.data
        self.display.show(
            {
                "Model": first.job.config.model or "a loaded model",
                **({"Data": "the built-in demo task (generated); pass --data for your own"} if data.demo else {}),
                "Rows": f"{len(data.train):,} to train on, {len(first.validation):,} to choose the rates, "
                f"{len(first.test):,} to score by {', '.join(metrics)}",
                "Variants": ", ".join(f"{v.name} ({v.job.plan.trainable:,})" for v in self.variants),
                "Trials": f"{first.job.schedule.steps:,} steps; rates {', '.join(f'{lr:g}' for lr in first.lrs)}; "
                f"seeds {', '.join(map(str, self.seeds))}",
                "Output": str(self.folder),
            }
        )

    def on_step(self, step: Step) -> None:
        self.step_seconds.append(step.seconds)
        if len(self.step_seconds) > 1 and time.monotonic() >= self.next_line:  # the first step warms up
            self.display.show({"Time": f"about {timedelta(seconds=round(self._seconds_left(step.step)))} left"})
            self.next_line = time.monotonic() + SECONDS_BETWEEN_LINES

    def on_trial(self, trial: Trial) -> None:
        self.score_seconds = trial.score_seconds or self.score_seconds
        if trial.status == "diverged":
            outcome = "diverged"
        elif trial.status == "finished":
            outcome = ", ".join(f"{name} {value:.4g}" for name, value in trial.scores.items())
        else:
            outcome = f"choosing loss {list(trial.choosing_loss.values())[-1]:.4g} at step {len(trial.log)}"
        self.display.show({"Trial": f"{trial.variant}, rate {trial.lr:g}, seed {trial.seed}: {outcome}"})

    def _seconds_left(self, step: int) -> float:
        """From the steps timed so far. Until a trial has been scored, scoring counts as one forward pass."""
        per_step, seconds = sum(self.step_seconds[1:]) / len(self.step_seconds[1:]), 0.0
        for variant in self.variants:
            steps, rates = variant.job.schedule.steps, len(variant.lrs)
            per_row = FORWARD_SHARE * per_step / variant.job.config.batch_size
            for seed in self.seeds:
                trials = [read_trial(self.folder, variant.name, lr, seed) for lr in variant.lrs]
                if any(trial.status == "finished" for trial in trials):
                    continue
                seconds += steps * per_step + (self.score_seconds or len(variant.test) * per_row)
                if seed == self.first_seed:
                    measured = sum([rates, *(kept for _, kept in search.rungs(rates, steps))][:-1])
                    measured -= sum(len(trial.choosing_loss) for trial in trials)
                    searched = search.extra_steps(rates, steps) - sum(len(trial.log) for trial in trials)
                    seconds += searched * per_step + measured * len(variant.validation) * per_row
        return max(0, seconds / self.processes - step * per_step)
