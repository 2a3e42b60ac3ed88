"""Train, pause and score a study's trials.

Processes share the work through file locks alone, so a slow one holds nobody up and a killed one leaves no claim.
"""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from lora_ffn.config.inference import ScoreOptions
from lora_ffn.config.model import ModelOptions
from lora_ffn.errors import LoraFfnError
from lora_ffn.evaluation.preferences import Rewards
from lora_ffn.evaluation.rewards import score_rewards
from lora_ffn.evaluation.score import score
from lora_ffn.generation.samples import sample_answers
from lora_ffn.runs.record import CHECKPOINTS, RunRecord
from lora_ffn.storage import remove
from lora_ffn.studies import search
from lora_ffn.studies.folder import check_same_base
from lora_ffn.studies.progress import Progress
from lora_ffn.studies.trials import TRIALS, Study, Trial, folder_name, read_trial, trial_folder, write_trial
from lora_ffn.studies.variants import Variant, key_of
from lora_ffn.training.checkpoints import newest_checkpoint
from lora_ffn.training.drift import drift
from lora_ffn.training.folder import begin_run, finish_run
from lora_ffn.training.job import Job, load_base, open_trainer
from lora_ffn.training.loop import Diverged, Tensors, Trainer
from lora_ffn.training.results import summarize
from lora_ffn.training.run import train
from lora_ffn.training.stopping import Interrupted, stopping_on_signals

SECONDS_BETWEEN_TRIES = 0.5


class Runner:
    """Runs a study's trials round by round, on a base that stays loaded."""

    def __init__(self, study: Study, variants: list[Variant], loaded: Any, progress: Progress) -> None:
        self.study, self.variants, self.loaded, self.progress = study, variants, loaded, progress
        self.lrs: dict[str, float | None] = {}
        """Each variant's rate, or None where all diverge."""
        self.counts: dict[str, int] = {}
        """Each variant's number of seeds so far."""
        self._bases: dict[str, Any] = {}

    def run(self, counts: dict[str, int]) -> None:
        """Returns once each variant's trials on that many seeds have ended, on some process."""
        waiting = [
            (variant, seed)
            for seed in self.study.seeds(max(counts.values()))
            for variant in self.variants
            if seed in self.study.seeds(counts[variant.name])
            and not (self.counts and seed in self.study.seeds(self.counts[variant.name]))
        ]
        self.progress.begin_round(waiting, first=not self.counts)
        while waiting:
            if ended := next((task for task in waiting if self._ends(*task)), None):
                waiting = [task for task in waiting if task is not ended]
            else:
                time.sleep(SECONDS_BETWEEN_TRIES)
        self.counts = counts

    def _ends(self, variant: Variant, seed: int) -> bool:
        """False if the trials must wait for another process."""
        if seed != self.study.first_seed and variant.name not in self.lrs:
            return False
        with suppress(Timeout), Trials(self.study, variant, seed, self._base_for, self.progress).claimed() as trials:
            if seed == self.study.first_seed:
                ranked = search.rank(variant.lrs, variant.job.schedule.steps, trials.validation_loss)
                self.lrs[variant.name] = next(filter(trials.finishes, ranked), None)
            elif lr := self.lrs[variant.name]:
                trials.finishes(lr)
            return True
        return False

    def _base_for(self, job: Job) -> Any:
        """Loaded once, unless variants differ in it. One is held at a time."""
        if (key := key_of(job.config, ModelOptions)) not in self._bases:
            self._bases.clear()
            self._bases[key] = load_base(job) if self.loaded is None else self.loaded
        return self._bases[key]


class Trials:
    """The trials of one variant and seed, which differ only in their rate and so take turns on one set of adapters.

    What the study's folder already holds is read from there, and the model is touched only for the rest.
    """

    def __init__(
        self, study: Study, variant: Variant, seed: int, base_for: Callable[[Job], Any], progress: Progress
    ) -> None:
        self.study, self.variant, self.seed, self.base_for, self.progress = study, variant, seed, base_for, progress
        self._undo = ExitStack()

    @contextmanager
    def claimed(self) -> Iterator["Trials"]:
        """Raises `Timeout` if another process has these trials. Once they have ended, their checkpoints go."""
        name = f"{folder_name(self.variant.name)}-seed{self.seed}"
        with FileLock(self.study.folder / TRIALS / ".locks" / name, timeout=0), self._undo:
            yield self
            for lr in self.variant.lrs:
                remove(self._folder(lr) / CHECKPOINTS)

    def validation_loss(self, lr: float, step: int) -> float:
        """The loss on the validation rows after `step` steps, or infinity if the trial diverged before that."""
        trial = self._read(lr)
        if step not in trial.choosing_loss and trial.status != "diverged":
            trial = self._run(trial, step, self._validated)
        return trial.choosing_loss.get(step, math.inf)

    def finishes(self, lr: float) -> bool:
        """Train to the end and score. False if the trial diverges."""
        if (trial := self._read(lr)).status == "dropped":
            trial = self._run(trial, self.variant.job.schedule.steps, self._scored)
        return trial.status == "finished"

    @cached_property
    def _start(self) -> tuple[Trainer, RunRecord, Tensors]:
        job = self.variant.trial(self.variant.lrs[0], self.seed)
        trainer, record = self._undo.enter_context(open_trainer(job, self.base_for(job)))
        check_same_base(self.study.folder, record)
        if job.world.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(job.world.device)
        return trainer, record, trainer.adapter()

    def _run(self, trial: Trial, step: int, measure: Callable[[Trial, Trainer], Trial]) -> Trial:
        """Train from the trial's checkpoint up to `step`, measure it there, and store the outcome."""
        job, folder = self.variant.trial(trial.lr, self.seed), self._folder(trial.lr)
        first, record, initial = self._start
        trainer = job.trainer(first.model, self.variant.validation or self.variant.test, first)
        saved = newest_checkpoint(folder)
        if saved and len(saved.log) <= step:
            trainer.load(saved)
        else:
            trainer.load_adapter(initial)
        if not (saved or trial.log):
            begin_run(folder, job.record(trainer, record.base), [])
        try:
            with stopping_on_signals(trainer.engine, job.world) as stop, suppress(Interrupted):
                train(job, trainer, folder, record.base, [self.progress.on_step], pause_at=step)
            if stop.requested:
                raise Interrupted.after(len(trainer.log), self.study.folder)
            trial = measure(replace(trial, log=max(trainer.log, trial.log, key=len)), trainer)
        except Diverged:
            trial = replace(trial, status="diverged", log=trainer.log)
        write_trial(self.study.folder, trial)
        self.progress.on_trial(trial)
        return trial

    def _validated(self, trial: Trial, trainer: Trainer) -> Trial:
        start = time.perf_counter()
        losses = trial.choosing_loss | {len(trainer.log): trainer.evaluate()}
        return replace(trial, choosing_loss=losses, choose_seconds=trial.choose_seconds + time.perf_counter() - start)

    def _scored(self, trial: Trial, trainer: Trainer) -> Trial:
        config, job = self.study.config, self.variant.trial(trial.lr, self.seed)
        results = summarize(trainer, len(trainer.log), {}, job.data.demo)
        start, rows = time.perf_counter(), self.variant.test
        options = ScoreOptions(
            extract=config.extract, max_new_tokens=job.config.max_new_tokens or config.max_new_tokens
        )
        measure = partial(score, options=options, engine=trainer.engine)
        rewards = Rewards.of(job.config.model_dump(), lambda _: trainer.reference)
        try:
            if self.study.rewards:
                scores = score_rewards(
                    trainer.model, job.chat, rows, self.study.rewards, options=options, engine=trainer.engine
                )
            else:
                scores = measure(trainer.model, job.chat, rows, self.study.metrics, rewards=rewards)
        except LoraFfnError:
            trainer.evaluate()  # raises Diverged if the last update broke the adapter
            raise
        results["drift"] = drift(trainer.model, job.data.tokenizer)
        samples = config.samples if self.seed == self.study.first_seed else 0
        trial = replace(
            trial,
            status="finished",
            scores={name: estimate.value for name, estimate in scores.tallies.items()},
            row_scores={name: estimate.values.tolist() for name, estimate in scores.tallies.items()},
            answers=sample_answers(trainer.model, job.chat, rows.without_bad(), samples, config.sample_tokens),
            score_seconds=time.perf_counter() - start,
            peak_memory=results["peak_memory"],
            drift=results["drift"],
        )
        record = replace(job.record(trainer, self._start[1].base), results=results)
        finish_run(self._folder(trial.lr), job, trainer, record, curve=False)
        return trial

    def _folder(self, lr: float) -> Path:
        return trial_folder(self.study.folder, self.variant.name, lr, self.seed)

    def _read(self, lr: float) -> Trial:
        return read_trial(self.study.folder, self.variant.name, lr, self.seed)
