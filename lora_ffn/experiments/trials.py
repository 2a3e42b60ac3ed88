"""Train, pause and score one variant's trials for one seed. Each trial is an ordinary run folder."""

import math
import re
import time
import zlib
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import TypeAdapter, ValidationError

from lora_ffn.config.inference import ScoreOptions
from lora_ffn.config.study import StudyConfig
from lora_ffn.errors import LoraFfnError
from lora_ffn.experiments.search import Search
from lora_ffn.experiments.variants import Variant
from lora_ffn.inference.decode import complete, reply_text
from lora_ffn.inference.score import Metric, last_text, score
from lora_ffn.runs import CHECKPOINTS, RunRecord
from lora_ffn.storage import atomic_write, remove
from lora_ffn.training.checkpoints import newest_checkpoint, save_checkpoint
from lora_ffn.training.display import quote
from lora_ffn.training.folder import begin_run, finish_run
from lora_ffn.training.job import Job, open_trainer
from lora_ffn.training.log import Step
from lora_ffn.training.loop import Abandoned, Diverged, Trainer, TrainerState
from lora_ffn.training.results import summarize
from lora_ffn.training.samples import sample_questions
from lora_ffn.training.stopping import Interrupted, stopping_on_signals

TRIALS = "trials"
TRIAL = "trial.json"


@dataclass(frozen=True)
class Answer:
    prompt: str
    expected: str
    reply: str


@dataclass(frozen=True)
class Trial:
    """One variant at one rate and seed, as far as it has run."""

    variant: str
    lr: float
    seed: int
    status: Literal["dropped", "finished", "diverged"] = "dropped"
    """dropped: it stopped early, because another rate did better."""
    log: list[Step] = field(default_factory=list, repr=False)
    choosing_loss: dict[int, float] = field(default_factory=dict)
    """By step."""
    scores: dict[str, float] = field(default_factory=dict)
    row_scores: dict[str, list[float]] = field(default_factory=dict, repr=False)
    """A value for each distinct prompt, whose mean is the score."""
    answers: list[Answer] = field(default_factory=list, repr=False)
    choose_seconds: float = 0.0
    score_seconds: float = 0.0
    peak_memory: int | None = None

    @property
    def train_seconds(self) -> float:
        return sum(step.seconds for step in self.log)


_AS_JSON = TypeAdapter(Trial)


def trial_folder(study: Path, variant: str, lr: float, seed: int) -> Path:
    return study / TRIALS / f"{folder_name(variant)}-lr{lr}-seed{seed}"


def folder_name(variant: str) -> str:
    """A name that is safe on any file system, and distinct even where case is not."""
    plain = re.sub(r"[^a-z0-9_-]+", "-", variant.lower())[:60].strip("-")
    return variant if plain == variant else f"{plain or 'variant'}-{zlib.crc32(variant.encode()):08x}"


def read_trial(study: Path, variant: str, lr: float, seed: int) -> Trial:
    path = trial_folder(study, variant, lr, seed) / TRIAL
    try:
        return _AS_JSON.validate_json(path.read_bytes()) if path.exists() else Trial(variant, lr, seed)
    except ValidationError:
        raise LoraFfnError(f"{path} is damaged. Delete its folder, and --resume runs that trial again.") from None


@dataclass(frozen=True)
class Bench:
    """What all of a study's trials share."""

    folder: Path
    config: StudyConfig
    first_seed: int
    search: Search
    metrics: Sequence[Metric]
    base_for: Callable[[Job], Any]
    check_base: Callable[[RunRecord], None]
    on_step: Callable[[Step], None]
    on_trial: Callable[[Trial], None]


class Trials(ExitStack):
    """The trials of one variant and seed, which differ only in their rate and so take turns on one set of adapters.

    What the study's folder already holds is read from there, and the model is touched only for the rest.
    """

    def __init__(self, bench: Bench, variant: Variant, seed: int) -> None:
        super().__init__()
        self.bench, self.variant, self.seed = bench, variant, seed

    def choosing_loss(self, lr: float, step: int) -> float:
        """The loss on the choosing rows after `step` steps, or infinity if the trial diverged before that."""
        trial = self._read(lr)
        if step not in trial.choosing_loss and trial.status != "diverged":
            trial = self._run(trial, step, self._with_choosing_loss)
        return trial.choosing_loss.get(step, math.inf)

    def finishes(self, lr: float) -> bool:
        """Train to the end and score. False if the trial diverges."""
        if (trial := self._read(lr)).status == "dropped":
            trial = self._run(trial, self.variant.job.schedule.steps, self._finished)
        return trial.status == "finished"

    def remove_checkpoints(self) -> None:
        for lr in self.variant.lrs:
            remove(self._folder(lr) / CHECKPOINTS)

    @cached_property
    def _start(self) -> tuple[Trainer, RunRecord, TrainerState]:
        job = self.variant.trial(self.variant.lrs[0], self.seed)
        trainer, record = self.enter_context(open_trainer(job, self.bench.base_for(job)))
        self.bench.check_base(record)
        if job.world.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(job.world.device)
        return trainer, record, trainer.state()

    def _run(self, trial: Trial, step: int, measure: Callable[[Trial, Trainer], Trial]) -> Trial:
        """Train from the trial's checkpoint up to `step`, measure it there, and store the outcome."""
        job, folder = self.variant.trial(trial.lr, self.seed), self._folder(trial.lr)
        first, _, initial = self._start
        choosing = self.variant.choosing
        trainer = Trainer(first.model, job.data.train, job.config, job.world, choosing, engine=first.engine)
        saved = newest_checkpoint(folder)
        trainer.load(saved if saved and len(saved.log) <= step else initial)
        if not (saved or trial.log):
            begin_run(folder, self._record(job, trainer), [])
        try:
            self._advance(job, trainer, folder, step)
            trial = measure(replace(trial, log=max(trainer.log, trial.log, key=len)), trainer)
        except Diverged:
            trial = replace(trial, status="diverged", log=trainer.log)
        with atomic_write(folder) as stage:
            (stage / TRIAL).write_bytes(_AS_JSON.dump_json(trial))
        self.bench.on_trial(trial)
        return trial

    def _advance(self, job: Job, trainer: Trainer, folder: Path, step: int) -> None:
        config, saved_at = job.config, time.monotonic()

        def save() -> None:
            if trainer.log:
                save_checkpoint(folder, job, trainer, self._record(job, trainer), trainer.state())

        with stopping_on_signals(trainer) as stop:
            with suppress(Abandoned):
                while len(trainer.log) < step:
                    self.bench.on_step(trainer.step())
                    is_due = config.save_every and len(trainer.log) % config.save_every == 0
                    if is_due or time.monotonic() - saved_at > 60 * config.save_minutes:
                        save()
                        saved_at = time.monotonic()
            save()
        if stop.requested:
            where = quote(self.bench.folder)
            raise Interrupted(f"Stopped by a signal. To continue, repeat the command with --resume --output {where}")

    def _with_choosing_loss(self, trial: Trial, trainer: Trainer) -> Trial:
        start = time.perf_counter()
        losses = trial.choosing_loss | {len(trainer.log): trainer.evaluate()}
        return replace(trial, choosing_loss=losses, choose_seconds=trial.choose_seconds + time.perf_counter() - start)

    def _finished(self, trial: Trial, trainer: Trainer) -> Trial:
        config, job = self.bench.config, self.variant.trial(trial.lr, self.seed)
        results = summarize(trainer, len(trainer.log), None, job.data.demo)
        start, rows = time.perf_counter(), self.variant.scoring
        options = ScoreOptions(extract=config.extract, max_new_tokens=config.max_new_tokens)
        try:
            scores = score(trainer.model, job.chat, rows, self.bench.metrics, options=options, engine=trainer.engine)
        except LoraFfnError:
            trainer.evaluate()  # raises Diverged if the last update broke the adapter
            raise
        trial = replace(
            trial,
            status="finished",
            scores={name: tally.value for name, tally in scores.tallies.items()},
            row_scores={name: tally.values.tolist() for name, tally in scores.tallies.items()},
            answers=self._answers(trainer) if self.seed == self.bench.first_seed and config.samples else [],
            score_seconds=time.perf_counter() - start,
            peak_memory=results["peak_memory"],
        )
        record = replace(self._record(job, trainer), results=results)
        finish_run(self._folder(trial.lr), job, trainer, record, curve=False)
        return trial

    def _answers(self, trainer: Trainer) -> list[Answer]:
        config, chat = self.bench.config, self.variant.job.chat
        questions = sample_questions(chat, self.variant.scoring, config.samples)
        prompts = [question.prompt_ids for question in questions]
        replies = complete(trainer.model, prompts, chat.stop_ids, max_new_tokens=config.sample_tokens)
        return [
            Answer(
                last_text(question.history),
                last_text([question.reply]),
                reply_text(chat.tokenizer, ids) + ("…" if len(ids) == config.sample_tokens else ""),
            )
            for question, ids in zip(questions, replies, strict=True)
        ]

    def _record(self, job: Job, trainer: Trainer) -> RunRecord:
        return job.record(trainer, self._start[1].base)

    def _folder(self, lr: float) -> Path:
        return trial_folder(self.bench.folder, self.variant.name, lr, self.seed)

    def _read(self, lr: float) -> Trial:
        return read_trial(self.bench.folder, self.variant.name, lr, self.seed)
