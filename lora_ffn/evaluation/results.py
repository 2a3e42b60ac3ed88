"""What `evaluate` hands back: one model beside its base, or several beside the first."""

from dataclasses import dataclass, field
from typing import Any

from lora_ffn.evaluation.report import comparison_text, evaluation_text
from lora_ffn.evaluation.scores import Changes, Scores


@dataclass(frozen=True, repr=False)
class Evaluation:
    scores: Scores
    base: Scores | None
    """The same rows with the adapter off. None for a bare model, or with `base=False`."""
    left_out: dict[str, int]
    """The number of rows that could not be scored, by reason."""
    worst_shown: int = 3

    @property
    def totals(self) -> dict[str, float]:
        return self.scores.totals

    def changes(self) -> Changes:
        """Each metric less the base's, with its paired interval."""
        return self.scores.changes_from(self.base) if self.base else {}

    def summary(self) -> dict[str, Any]:
        """What `lora-ffn eval --json` prints."""
        summary = self.scores.summary() | {"rows": self.scores.rows, "left_out": self.left_out}
        if self.base:
            summary |= {"base": self.base.summary(), "change": _listed(self.changes())}
        return summary | {"worst": self.scores.worst(self.worst_shown)}

    def table(self) -> list[dict[str, Any]]:
        """What `--predictions` writes."""
        return _side_by_side({"": self.scores} | ({"base_": self.base} if self.base else {}))

    def __repr__(self) -> str:
        return evaluation_text(self.scores, self.base, self.left_out, self.worst_shown)


@dataclass(frozen=True, repr=False)
class Comparison:
    runs: dict[str, Scores]
    """By the names that were given, all on the same rows."""
    left_out: dict[str, int]
    unlike: dict[str, dict[str, str]]
    """For each run but the first: the metrics that mean something else there, each with the reason."""
    changed_replies: dict[str, int] = field(default_factory=dict)
    """For an endpoint: how many of its answers are not the first run's."""

    @property
    def totals(self) -> dict[str, dict[str, float]]:
        return {name: scores.totals for name, scores in self.runs.items()}

    def changes(self) -> dict[str, Changes]:
        """For each run but the first: each metric less the first run's, with its paired interval."""
        first = next(iter(self.runs.values()))
        return {name: self.runs[name].changes_from(first, unlike) for name, unlike in self.unlike.items()}

    def summary(self) -> dict[str, Any]:
        """What `lora-ffn eval A B --json` prints."""
        return {
            "runs": {name: scores.summary() for name, scores in self.runs.items()},
            "changes": {name: _listed(changes) for name, changes in self.changes().items()},
            **({"changed_replies": self.changed_replies} if self.changed_replies else {}),
            "rows": next(iter(self.runs.values())).rows,
            "left_out": self.left_out,
        }

    def table(self) -> list[dict[str, Any]]:
        """What `--predictions` writes."""
        return _side_by_side({f"{name}:": scores for name, scores in self.runs.items()})

    def __repr__(self) -> str:
        return comparison_text(self.runs, self.changes(), self.unlike, self.left_out, self.changed_replies)


def _listed(changes: Changes) -> dict[str, Any]:
    intervals = {name: interval for name, (_, interval) in changes.items()}
    return {name: change for name, (change, _) in changes.items()} | {"intervals": intervals}


def _side_by_side(models: dict[str, Scores]) -> list[dict[str, Any]]:
    """Each model's columns begin with its key. A prompt or references that differ from the first's get their own."""
    tables = {prefix: scores.table() for prefix, scores in models.items()}
    rows: list[dict[str, Any]] = [{} for _ in range(max(map(len, tables.values())))]
    for prefix, table in tables.items():
        for row, own in zip(rows, table, strict=False):
            for name, value in own.items():
                shared = name in ("prompt", "references") and row.get(name, value) == value
                row[name if shared else prefix + name] = value
    return rows
