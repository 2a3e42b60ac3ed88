"""What a study shows while it runs: its plan, each trial's outcome, and the time that it expects to take."""

import time
from dataclasses import dataclass, field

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
    _bar: rich.progress.Progress = field(init=False)

    def plan(self, metrics: list[str]) -> None:
        first = self.variants[0]
        data, config = first.job.data, self.study.config
        validation = f"{len(first.validation):,} for validation, " if first.validation else ""
        rates = f"lr {', '.join(f'{lr:g}' for lr in first.lrs)}; " if len(first.lrs) > 1 else ""
        fewest, most = config.seed_counts[0], config.seed_counts[-1]
        further = f", and up to {most - fewest} more for close calls" if most > fewest else ""
        self.display.show(
            {
                "Model": first.job.config.model or "a loaded model",
                **({"Data": DEMO} if data.demo else {}),
                "Rows": f"{len(data.train):,} to train on, {validation}"
                f"{len(first.test):,} to test by {', '.join(metrics)}",
                "Variants": ", ".join(f"{v.name} ({v.job.plan.trainable:,})" for v in self.variants),
                "Trials": f"{first.job.schedule.steps:,} steps; {rates}"
                f"seeds {', '.join(map(str, self.study.seeds(fewest)))}{further}",
                "Output": str(self.study.folder),
            }
        )

    def begin_round(self, tasks: list[tuple[Variant, int]], first: bool) -> None:
        """`tasks` are variants and seeds."""
        steps = sum(self._steps_left(*task) for task in tasks)
        self._bar = progress_bar(steps / self.processes)
        if steps and not first:
            self.display.show({"Close": f"another seed for {', '.join(variant.name for variant, _ in tasks)}"})

    def on_step(self, step: Step) -> None:
        if (left := advance(self._bar)) and time.monotonic() >= self.next_line:
            scope = " in this round of seeds" if len(self.study.config.seed_counts) > 1 else ""
            self.display.show({"Time": f"about {left} left{scope}"})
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
