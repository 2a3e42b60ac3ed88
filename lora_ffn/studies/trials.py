"""What a study stores of each trial, in an ordinary run folder."""

import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from pydantic import TypeAdapter

from lora_ffn.config.study import StudyConfig
from lora_ffn.evaluation.choose import Metric
from lora_ffn.generation.samples import Answer
from lora_ffn.rewards.reward import Reward
from lora_ffn.runs.log import Step
from lora_ffn.storage import atomic_write, reading

TRIALS = "trials"
TRIAL = "trial.json"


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
    drift: float | None = None
    """KL(base ‖ adapted) a token on general text, in nats. The oldest trials have none."""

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
    with reading(path, "Delete its folder, and --resume runs that trial again."):
        return _AS_JSON.validate_json(path.read_bytes()) if path.exists() else Trial(variant, lr, seed)


def write_trial(study: Path, trial: Trial) -> None:
    with atomic_write(trial_folder(study, trial.variant, trial.lr, trial.seed)) as stage:
        (stage / TRIAL).write_bytes(_AS_JSON.dump_json(trial))


@dataclass(frozen=True)
class Study:
    """What all of a study's trials share."""

    folder: Path
    config: StudyConfig
    first_seed: int
    metrics: dict[str, Metric]
    rewards: Sequence[Reward] = ()
    """If there are any, they score the trials."""

    def seeds(self, count: int) -> list[int]:
        """Those that run for a variant with `count` seeds in the comparison. The first seed always does."""
        return list(dict.fromkeys([self.first_seed, *self.config.all_seeds[:count]]))
