"""What a run shows: a bar in a terminal or a notebook, and plain lines in a log file."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn
from rich.text import Text
from transformers import logging as transformers_logging

from lora_ffn.config.objective import ObjectiveOptions
from lora_ffn.data.build import quoted
from lora_ffn.data.rows.kinds import ROW_NAMES
from lora_ffn.runs.log import Step
from lora_ffn.terminal import counted, printable, quote, shortened
from lora_ffn.training.job import Job
from lora_ffn.training.results import RunResult
from lora_ffn.training.summary import LONGEST_QUOTE, figures_text, outcome_facts, sample_facts

SECONDS_BETWEEN_LINES = 10
RECENT_STEPS = 20
DEMO = "the built-in demo task (generated); pass --data for your own"


class Display:
    """Writes to standard output, because `accelerate launch` pipes standard error, where no terminal is seen."""

    def __init__(self, quiet: bool) -> None:
        self.console = Console(quiet=quiet, soft_wrap=True)

    def show(self, facts: dict[str, str]) -> None:
        """Labelled lines. They quote users' data and models' answers, so nothing in them may act as markup."""
        lines = [Text.assemble((f"{label:<11}", "bold"), printable(fact)) for label, fact in facts.items()]
        self.console.print(Text("\n").join(lines))

    def plan(self, job: Job, folder: Path) -> None:
        config, data, plan, schedule, world = job.config, job.data, job.plan, job.schedule, job.world
        strategy = f"as in {config.init_adapter}" if config.init_adapter else config.strategy
        source = DEMO if data.demo else ", ".join(config.data)
        rows = [f"{len(data.train):,} to train on", f"{len(data.held_out or ()):,} held out"]
        rows += [f"{count:,} left out ({reason})" for reason, count in data.left_out.items()]
        device = [str(world.device), config.dtype, *([config.quantize] if config.quantize else [])]
        if world.device.type == "cpu":
            device.append(counted(torch.get_num_threads(), "thread"))
        device.append(f"{world.size} processes" if world.size > 1 else "1 process")
        self.show(
            {
                "Model": f"{config.model} ({plan.total_parameters:,} parameters, activation {plan.activation})",
                "Adapters": f"{strategy}, rank {plan.rank}, alpha {plan.alpha:g}: {', '.join(plan.matrices)}",
                "Formula": plan.formula,
                "Trainable": f"{plan.formula_with_numbers} = {plan.trainable:,} "
                f"({plan.trainable / plan.total_parameters:.2%} of the model)",
                "Data": source or "rows from Python",
                "Objective": _objective(job),
                "Rows": ", ".join(rows),
                **{f"Source {number}": text for number, text in enumerate(data.mixture(), 1)},
                **({"Unused": quoted(data.unused_columns)} if data.unused_columns else {}),
                **({"System": shortened(data.format.system, LONGEST_QUOTE)} if data.format.system else {}),
                "Tokens": f"{int(data.train.tokens.sum()):,} an epoch, at most {data.train.longest:,} an example",
                "Steps": f"{schedule.steps:,} of up to {config.batch_size} rows, "
                f"{counted(round(schedule.steps / schedule.steps_per_epoch, 2), 'epoch')}",
                "Optimizer": f"{config.optimizer}, lr {config.lr:g}, {config.schedule}, "
                f"{counted(schedule.warmup_steps, 'warm-up step')}",
                "Device": ", ".join(device) + (", base sharded" if config.shard else ""),
                "Output": str(folder),
            }
        )

    def token_rows(self, adapter: dict[str, Any]) -> None:
        """Of a run's record. Only the weights show which tokens need them, so they are not part of the plan."""
        if "tokens" in adapter:
            spelt = shortened(quoted(adapter["tokens"]), LONGEST_QUOTE)
            self.show({"Token rows": f"{spelt}: {adapter['token_parameters']:,} more trainable parameters"})

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Keep transformers' own bars, which redraw with carriage returns, out of log files."""
        with ExitStack() as undo:
            watched = not self.console.quiet and (self.console.is_interactive or self.console.is_jupyter)
            if not watched and transformers_logging.is_progress_bar_enabled():
                transformers_logging.disable_progress_bar()
                undo.callback(transformers_logging.enable_progress_bar)
            yield

    @contextmanager
    def progress(
        self, log: list[Step], total: int, shown: Sequence[str] = ("loss",)
    ) -> Iterator[Callable[[Step], None]]:
        """Yield a function to call after each step has joined `log`. It prints the `shown` figures."""
        can_redraw = bool(find_spec("ipywidgets")) if self.console.is_jupyter else self.console.is_interactive
        live = can_redraw and not self.console.quiet
        bar = progress_bar(total, len(log), self.console if live else None)
        next_line = 0.0

        def update(step: Step) -> None:
            nonlocal next_line
            recent = log[-RECENT_STEPS:]
            speed = sum(one.tokens for one in recent) / sum(one.seconds for one in recent)
            status = f"step {step.step}/{total}  {figures_text(step.figures(), shown)}  {speed:,.0f} tokens/s"
            if left := advance(bar):
                status += f"  {left} left"
            bar.update(bar.task_ids[0], description=status, refresh=True)
            if step.eval_loss is not None:
                status += f"  held-out {figures_text(step.held_out(), shown)}"
            due = not live and (time.monotonic() >= next_line or step.step == total)
            if due or (step.eval_loss is not None and step.step < total):
                self.console.print(Text(status))
                next_line = time.monotonic() + SECONDS_BETWEEN_LINES

        with bar:
            yield update

    def outcome(self, result: RunResult, shown: Sequence[str] = ("loss",)) -> None:
        self.console.print()
        self.show(outcome_facts(result, shown))

    def samples_and_next(self, result: RunResult) -> None:
        for sample in result.samples:
            self.console.print()
            self.show(sample_facts(sample))
        self.console.print()
        self.show({"Next": f"lora-ffn chat {quote(result.output)}"})


def _objective(job: Job) -> str:
    config = job.config
    if job.own_objective:
        return "your own"
    options = config.model_dump(include=ObjectiveOptions.model_fields.keys() - {"objective"}, exclude_none=True)
    numbers = [
        f"{name.replace('_', ' ')} {value:g}" for name, value in options.items() if isinstance(value, float | int)
    ]
    numbers += [f"reward {' + '.join(config.reward)}"] if config.reward else []
    against = [f"against {config.init_adapter or 'the base'}"] * bool(job.objective.has_reference and config.beta)
    return ", ".join([f"{config.objective} on {ROW_NAMES[job.data.kind]}", *numbers, *against])


def progress_bar(total: float, done: int = 0, console: Console | None = None) -> Progress:
    """One task, drawn on `console` if there is one. Its speed is the mean so far, since a step may take minutes."""
    columns = BarColumn(bar_width=20), TextColumn("{task.description}", markup=False)
    bar = Progress(*columns, console=console, auto_refresh=False, speed_estimate_period=math.inf, disable=not console)
    bar.add_task(f"step {done}/{total}", total=total, completed=done)
    return bar


def advance(bar: Progress, steps: float = 1) -> str | None:
    """Returns the time left, from the second call on: the first step warms up."""
    (task,) = bar.tasks
    bar.advance(task.id, steps)
    return None if task.time_remaining is None else TimeRemainingColumn().render(task).plain
