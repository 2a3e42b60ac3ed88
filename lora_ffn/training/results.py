"""What a run hands back."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from lora_ffn.model.hardware import peak_memory
from lora_ffn.runs.log import Step, parse_log
from lora_ffn.runs.record import LOG, RECORD, read_run
from lora_ffn.storage import reading
from lora_ffn.training.loop import Trainer
from lora_ffn.training.summary import summary_html


@dataclass(frozen=True)
class Sample:
    prompt: str
    expected: str
    before: str
    after: str


@dataclass(frozen=True)
class RunResult:
    """A path, so it goes wherever its folder does."""

    output: Path
    steps: list[Step] = field(repr=False)
    """The whole log, a resumed run's earlier steps included."""
    trainable: int
    kept_step: int
    """The step whose adapter is in `output`."""
    eval_loss_before: float | None
    eval_loss: float | None
    """The held-out loss of that adapter."""
    stopped_early: bool
    seconds: float
    """The steps' time added up."""
    tokens_per_second: float
    peak_memory: int
    """Bytes: the most that torch allocated on a GPU, or else the most that the process has ever held."""
    drift: float | None = None
    """KL(base ‖ adapted) a token on general text, in nats. None for a sharded run."""
    held_out_before: dict[str, float] = field(default_factory=dict, repr=False)
    held_out: dict[str, float] = field(default_factory=dict, repr=False)
    """All the objective's figures on the held-out rows, such as "reward_accuracy"."""
    samples: list[Sample] = field(default_factory=list, repr=False)

    def __fspath__(self) -> str:
        return str(self.output)

    def _repr_html_(self) -> str:
        return summary_html(self)


def read_result(folder: Path) -> RunResult:
    """The result of a finished run. Samples quote the data, so they are not stored."""
    record = read_run(folder)
    with reading(folder / LOG):
        steps = parse_log((folder / LOG).read_bytes())
        if len(steps) < record.results["kept_step"]:
            raise ValueError("it lacks steps")
    with reading(folder / RECORD):
        facts = {"output": folder, "steps": steps, "trainable": record.adapter["trainable"]}
        return TypeAdapter(RunResult).validate_python(record.results | facts)


def summarize(trainer: Trainer, kept_step: int, before: dict[str, float], demo: bool = False) -> dict[str, Any]:
    """The `results` of run.json. `before` holds the held-out figures at the start."""
    seconds = sum(step.seconds for step in trainer.log)
    return {
        "kept_step": kept_step,
        "eval_loss_before": before.get("loss"),
        "eval_loss": trainer.log[kept_step - 1].eval_loss,
        "held_out_before": before,
        "held_out": trainer.log[kept_step - 1].held_out(),
        "stopped_early": not trainer.finished,
        "seconds": seconds,
        "tokens_per_second": sum(step.tokens for step in trainer.log) / seconds,
        "peak_memory": peak_memory(trainer.world.device),
        "demo": demo,
    }
