"""The results file of strategies.py: a line for each finished trial, with no text of the data sets."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Literal

import checkout  # noqa: F401
from pydantic import TypeAdapter

from lora_ffn.storage import atomic_write, reading

Optimizer = Literal["muon", "adamw"]


@dataclass(frozen=True)
class Run:
    model: str
    task: str
    steps: int
    batch_size: int
    optimizer: Optimizer
    tuned: bool
    strategy: str
    rank: int
    seed: int

    @property
    def adapter(self) -> str:
        return f"{self.strategy}-r{self.rank}"

    def __str__(self) -> str:
        rule = self.optimizer + " tuned" * self.tuned
        return f"{Path(self.model).name}, {self.task}, {rule}, {self.strategy} at rank {self.rank}, seed {self.seed}"


@dataclass(frozen=True)
class Outcome:
    """One that diverged has only the first two fields."""

    data: str
    """A digest of the task's rows."""
    machine: str
    lr: float | None = None
    at_edge: bool = False
    """The highest or the lowest of the rates won."""
    trainable: int = 0
    drift: float | None = None
    rows: list[int] = field(default_factory=list)
    """Each test row's jackknife pseudo-value of the loss, in thousandths. Their mean is the loss."""

    @property
    def loss(self) -> float:
        return fmean(self.rows) / 1000 if self.rows else math.inf


Results = dict[Run, Outcome]
Seconds = dict[str, dict[str, list[float]]]  # of some steps, by task and adapter
_SECONDS = TypeAdapter(Seconds)
_LINE = TypeAdapter(tuple[Run, Outcome])


def read_results(path: Path) -> Results:
    results: Results = {}
    for number, line in enumerate(_lines(path), 1):
        with reading(path, f"Delete line {number}, and that trial runs again."):
            if line.strip():
                results.setdefault(*_LINE.validate_json(line))
    return results


def add_result(path: Path, run: Run, outcome: Outcome) -> None:
    """The file is replaced whole, so no kill leaves half a line."""
    with atomic_write(path.parent) as stage:
        (stage / path.name).write_bytes(b"\n".join([*_lines(path), _LINE.dump_json((run, outcome)), b""]))


def read_seconds(results: Path) -> Seconds:
    with reading(path := results.with_suffix(".seconds.json"), "Delete it, and pass --time."):
        return _SECONDS.validate_json(path.read_text(encoding="utf-8-sig")) if path.exists() else {}


def add_seconds(results: Path, task: str, seconds: dict[str, list[float]]) -> None:
    with atomic_write(results.parent) as stage:
        text = _SECONDS.dump_json(read_seconds(results) | {task: seconds})
        (stage / results.with_suffix(".seconds.json").name).write_bytes(text + b"\n")


def _lines(path: Path) -> list[bytes]:
    with reading(path, "Restore it."):
        return path.read_text(encoding="utf-8-sig").encode().splitlines() if path.exists() else []
