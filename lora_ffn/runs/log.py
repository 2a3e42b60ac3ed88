"""The log of a run: one `Step` a line of metrics.jsonl."""

import json
from dataclasses import dataclass, field, fields, replace
from typing import Any


@dataclass(frozen=True)
class Step:
    step: int
    """Counted from 1."""
    loss: float
    """Before the step's update. In supervised training, the mean over its labelled tokens."""
    lr: float
    grad_norm: float
    """Before clipping."""
    tokens: int
    """The examples' own tokens through their last label, however many were computed."""
    seconds: float
    eval_loss: float | None = None
    """The held-out loss after the update, on the steps that measure it."""
    metrics: dict[str, float] = field(default_factory=dict)
    """The objective's other figures. Those of the held-out rows begin with "eval_"."""

    @classmethod
    def of(cls, figures: dict[str, Any]) -> "Step":
        own = {entry.name: figures[entry.name] for entry in fields(cls) if entry.name in figures}
        return cls(**own, metrics={name: value for name, value in figures.items() if name not in own})

    def evaluated(self, held_out: dict[str, float]) -> "Step":
        others = {f"eval_{name}": value for name, value in held_out.items() if name != "loss"}
        return replace(self, eval_loss=held_out["loss"], metrics=self.metrics | others)

    def held_out(self) -> dict[str, float]:
        return {name.removeprefix("eval_"): value for name, value in self.figures().items() if name.startswith("eval_")}

    def figures(self) -> dict[str, float]:
        own = {name: value for name, value in vars(self).items() if value is not None and name != "metrics"}
        return own | self.metrics


def format_log(log: list[Step]) -> str:
    return "".join(json.dumps(step.figures()) + "\n" for step in log)


def parse_log(text: bytes) -> list[Step]:
    return [Step.of(json.loads(line)) for line in text.splitlines()]


def headline(log: list[Step]) -> str:
    """The figure that shows progress. GRPO's loss does not: it stays near zero."""
    return "reward" if any("reward" in step.metrics for step in log) else "loss"


def best_step(log: list[Step]) -> int | None:
    """The first step with the lowest held-out loss."""
    measured = [(step.eval_loss, step.step) for step in log if step.eval_loss is not None]
    return min(measured)[1] if measured else None


def evaluations_since_best(log: list[Step]) -> int:
    return sum(step.eval_loss is not None for step in log[best_step(log) :])
