"""What scoring one model hands back."""

import math
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from lora_ffn.evaluation.labels import Confusion, Label
from lora_ffn.evaluation.metrics import Estimate, Interval

# The first of these that a row has says how bad it is, beside the value of a perfect reply.
_RANKED_BY = {"field_accuracy": 1, "exact_match": 1, "label_accuracy": 1, "chrf": 100, "bleu": 100, "reward": math.inf}

Changes = dict[str, tuple[float, Interval | None]]


@dataclass(frozen=True)
class Prediction:
    prompt: str
    """The last message before the reply."""
    text: str
    references: list[str]
    cut_off: bool
    """The reply reached the limit of new tokens."""
    scores: Mapping[str, float | None]
    """This reply's figures, and the "loss" of the rows that ask for it. None where a figure does not apply."""


@dataclass(frozen=True)
class RowLoss:
    prompt: str
    reference: str
    """The row's last reply, or its plain text."""
    loss: float


@dataclass(frozen=True)
class Scores:
    rows: int
    tallies: dict[str, Estimate]
    predictions: list[Prediction] = field(repr=False)
    """One for each distinct prompt. Empty if only the loss was measured."""
    losses: list[RowLoss] = field(default_factory=list, repr=False)
    labels: dict[str, Label] = field(default_factory=dict, repr=False)
    """With "label_accuracy": each label, the worst first."""
    confusions: list[Confusion] = field(default_factory=list, repr=False)
    """With "label_accuracy": each kind of mistake, the commonest first."""

    @property
    def totals(self) -> dict[str, float]:
        totals = {}
        for name, result in self.tallies.items():
            totals[name] = result.value
            if name == "loss":
                totals["perplexity"] = perplexity(result.value)
        return totals

    def changes_from(self, other: "Scores", without: Collection[str] = ()) -> Changes:
        """Each metric less that of another model on the same rows, with its paired interval."""
        before, after = other.tallies, self.tallies
        both = (name for name in before if name in after and name not in without)
        return {name: (after[name].value - before[name].value, after[name].gain_over(before[name])) for name in both}

    def table(self) -> list[dict[str, Any]]:
        """A row for each distinct prompt, or for each row of the data if no reply was generated."""
        return [
            {"prompt": p.prompt, "prediction": p.text, "references": p.references, **p.scores, "cut_off": p.cut_off}
            for p in self.predictions
        ] or [{"prompt": row.prompt, "references": [row.reference], "loss": row.loss} for row in self.losses]

    def worst(self, count: int) -> list[dict[str, Any]]:
        """Rows of the `table`: the replies with the lowest score, and among equals those with the highest loss."""
        rows = self.table()
        name = next((name for name in _RANKED_BY if rows and name in rows[0]), None)
        if name is None and "loss" not in self.tallies:  # a user's own metric alone
            name = next(iter(self.tallies))
        if name:
            rows = [
                row for row in rows if row.get(name) is not None and row[name] < _RANKED_BY.get(name, math.inf) - 1e-9
            ]
        return sorted(rows, key=lambda row: (row[name] if name else 0, -row.get("loss", 0)))[:count]

    def summary(self) -> dict[str, Any]:
        summary: dict[str, Any] = self.totals | {
            "intervals": {name: own.interval() for name, own in self.tallies.items()}
        }
        if self.predictions:
            summary |= {"prompts": len(self.predictions), "cut_off": sum(p.cut_off for p in self.predictions)}
        if self.labels:
            summary["labels"] = {name: asdict(label) for name, label in self.labels.items()}
            summary["confusions"] = list(map(asdict, self.confusions))
        return summary


def perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))
