"""What a run shows: a bar in a terminal or a notebook, and plain lines in a log file."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from datetime import timedelta
from importlib.util import find_spec
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.text import Text
from transformers import logging as transformers_logging

from lora_ffn.data.build import quoted
from lora_ffn.runs.log import Step
from lora_ffn.terminal import printable, quote
from lora_ffn.training.job import Job
from lora_ffn.training.results import RunResult

SECONDS_BETWEEN_LINES = 10
RECENT_STEPS = 20
LONGEST_QUOTE = 240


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
        source = "the built-in demo task (generated); pass --data for your own" if data.demo else ", ".join(config.data)
        rows = [f"{len(data.train):,} to train on", f"{len(data.held_out or ()):,} held out"]
        rows += [f"{count:,} left out ({reason})" for reason, count in data.left_out.items()]
        device = [str(world.device), config.dtype, *([config.quantize] if config.quantize else [])]
        if world.device.type == "cpu":
            device.append(_count(torch.get_num_threads(), "thread"))
        device.append(f"{world.size} processes" if world.size > 1 else "1 process")
        self.show(
            {
                "Model": f"{config.model} ({plan.total_parameters:,} parameters, activation {plan.activation})",
                "Adapters": f"{strategy}, rank {plan.rank}, alpha {plan.alpha:g}: {', '.join(plan.matrices)}",
                "Formula": plan.formula,
                "Trainable": f"{plan.formula_with_numbers} = {plan.trainable:,} "
                f"({plan.trainable / plan.total_parameters:.2%} of the model)",
                "Data": source or "rows from Python",
                "Rows": ", ".join(rows),
                **({"Unused": quoted(data.unused_columns)} if data.unused_columns else {}),
                **({"System": _shortened(data.format.system)} if data.format.system else {}),
                "Tokens": f"{int(data.train.tokens.sum()):,} an epoch, at most {data.train.longest:,} an example",
                "Steps": f"{schedule.steps:,} of up to {config.batch_size} rows, "
                f"{_count(round(schedule.steps / schedule.steps_per_epoch, 2), 'epoch')}",
                "Rate": f"{config.lr:g}, {config.schedule}, {_count(schedule.warmup_steps, 'warm-up step')}",
                "Device": ", ".join(device) + (", base sharded" if config.shard else ""),
                "Output": str(folder),
            }
        )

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
    def progress(self, log: list[Step], total: int) -> Iterator[Callable[[Step], None]]:
        """Yield a function to call after each step has joined `log`."""
        can_redraw = bool(find_spec("ipywidgets")) if self.console.is_jupyter else self.console.is_interactive
        live = can_redraw and not self.console.quiet
        columns = BarColumn(bar_width=20), TextColumn("{task.description}", markup=False)
        bar = Progress(*columns, console=self.console, auto_refresh=False)
        task = bar.add_task(f"step {len(log)}/{total}", total=total, completed=len(log))
        next_line = 0.0

        def update(step: Step) -> None:
            nonlocal next_line
            status = _status(log, total)
            if step.eval_loss is not None:
                status += f"  held-out loss {step.eval_loss:.4f}"
            if live:
                bar.update(task, completed=step.step, description=_status(log, total), refresh=True)
            due = not live and (time.monotonic() >= next_line or step.step == total)
            if due or (step.eval_loss is not None and step.step < total):
                self.console.print(Text(status))
                next_line = time.monotonic() + SECONDS_BETWEEN_LINES

        with bar if live else nullcontext():
            yield update

    def outcome(self, result: RunResult) -> None:
        steps, facts = len(result.steps), {}
        facts["Trained"] = (
            f"{_count(steps, 'step')} in {_clock(result.seconds)}{', stopped early' if result.stopped_early else ''}, "
            f"{result.tokens_per_second:,.0f} tokens/s, peak memory {result.peak_memory / 2**30:.1f} GiB"
        )
        if result.eval_loss is not None and result.eval_loss_before is not None:
            facts["Held-out"] = f"loss {result.eval_loss_before:.4f} before, {result.eval_loss:.4f} after"
            if result.eval_loss >= result.eval_loss_before:
                facts["Held-out"] += ". It did not improve: try a lower --lr, fewer --epochs or more rows"
        best = f" (the adapter of step {result.kept_step}, the best)" if result.kept_step != steps else ""
        self.console.print()
        self.show(facts | {"Saved": f"{result.output}{best}"})

    def samples_and_next(self, result: RunResult) -> None:
        for sample in result.samples:
            self.console.print()
            self.show({label.capitalize(): _shortened(text) for label, text in vars(sample).items()})
        self.console.print()
        self.show({"Next": f"lora-ffn chat {quote(result.output)}"})


def _status(log: list[Step], total: int) -> str:
    last, recent = log[-1], log[-RECENT_STEPS:]
    seconds = sum(step.seconds for step in recent)
    return (
        f"step {last.step}/{total}  loss {last.loss:.4f}  {sum(step.tokens for step in recent) / seconds:,.0f} tokens/s"
        f"  {_clock(seconds / len(recent) * (total - last.step))} left"
    )


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def _count(number: float, noun: str) -> str:
    return f"{number:,g} {noun}{'' if number == 1 else 's'}"


def _shortened(text: str) -> str:
    half = LONGEST_QUOTE // 2
    return text if len(text) <= LONGEST_QUOTE else f"{text[:half]} … {text[-half:]}"
