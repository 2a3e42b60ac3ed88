"""A training run, from its options to its folder."""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from lora_ffn.config.train import TrainConfig
from lora_ffn.integrity import check_run_files
from lora_ffn.runs import RunRecord, is_run, read_run
from lora_ffn.training.arguments import place, split_arguments
from lora_ffn.training.checkpoints import newest_checkpoint, restore_best, save_checkpoint
from lora_ffn.training.display import Display, quote
from lora_ffn.training.folder import append_step, begin_run, check_replaceable, claimed_run, finish_run
from lora_ffn.training.job import Job, load_base, open_trainer, plan_job
from lora_ffn.training.log import Step, best_step, evaluations_since_best
from lora_ffn.training.loop import Abandoned, Trainer, TrainerState
from lora_ffn.training.results import RunResult, read_result, summarize
from lora_ffn.training.resume import check_same_run, inherit
from lora_ffn.training.samples import sample_answers
from lora_ffn.training.stopping import Interrupted, stopping_on_signals
from lora_ffn.training.trackers import check_installed, tracked
from lora_ffn.training.world import World, join_world

OnStep = Callable[[Step], object]


def finetune(
    config: TrainConfig | None = None,
    *,
    model: str | Path | PreTrainedModel | None = None,
    tokenizer: PreTrainedTokenizerBase | None = None,
    data: Any = None,
    eval_data: Any = None,
    on_step: OnStep | None = None,
    quiet: bool = False,
    world: World | None = None,
    **options: Any,
) -> RunResult:
    """Train an adapter and write its run folder. `options` are the fields of `TrainConfig`, and override `config`.

    `model` is a name, a folder or a loaded model, which is left as it was found. `data` and `eval_data` are paths, a
    `datasets.Dataset` or a list of dicts. `on_step` is called with each `Step`, on the main process.
    """
    named, loaded, rows, eval_rows = split_arguments(model, tokenizer, data, eval_data)
    asked = (config or TrainConfig()).replace(**named, **options)
    world = place(world or join_world(), loaded)
    display = Display(quiet or not world.is_main)
    check_installed(asked.report_to)

    with ExitStack() as stack:
        # Only the main process touches the folder, so machines need no file system in common.
        folder = world.from_main(lambda: stack.enter_context(claimed_run(asked)))
        earlier = world.from_main(lambda: read_run(folder) if asked.resume and is_run(folder) else None)
        config = (inherit(asked, earlier) if earlier else asked).replace(output=folder)
        world.from_main(lambda: check_replaceable(folder, config))
        known = [earlier.data_fingerprint] if earlier else []
        job = plan_job(
            config, world, model=loaded, tokenizer=tokenizer, rows=rows, eval_rows=eval_rows, fingerprints=known
        )
        if earlier:
            check_same_run(folder, job.record(), earlier)
        if earlier and earlier.results:
            world.from_main(lambda: check_run_files(folder))
            display.show({"Resume": f"nothing to do: the run in {folder} has finished"})
            result = world.from_main(lambda: read_result(folder))
            display.outcome(result)
        else:
            result = _run(job, loaded, folder, earlier, display, on_step)
    display.samples_and_next(result)
    return result


def _run(
    job: Job,
    loaded: PreTrainedModel | None,
    folder: Path,
    earlier: RunRecord | None,
    display: Display,
    on_step: OnStep | None,
) -> RunResult:
    config, world = job.config, job.world
    state = world.from_main(lambda: newest_checkpoint(folder)) if earlier else None
    display.plan(job, folder)
    for notice in job.data.notices if world.is_main else ():
        logging.getLogger(__name__).warning(notice)
    if world.device.type == "cuda":
        torch.cuda.init()
        torch.cuda.reset_peak_memory_stats(world.device)

    with display.loading():
        base = loaded or load_base(job)

    with open_trainer(job, base) as (trainer, record):
        display.show({"Engine": trainer.engine.description})
        if earlier:
            check_same_run(folder, record, earlier)  # now that the weights can be compared too
        initial = trainer.adapter()
        loss_before = trainer.evaluate() if job.data.held_out else None
        if state:
            trainer.load(state)
        if config.resume:
            display.show(
                {"Resume": f"after step {len(state.log)}" if state else "no checkpoint yet: starting at step 1"}
            )
        world.from_main(lambda: begin_run(folder, record, trainer.log))

        def finish() -> RunResult:
            kept = restore_best(folder, trainer) if config.keep == "best" else len(trainer.log)
            results = summarize(trainer, kept, loss_before, job.data.demo)
            finish_run(folder, job, trainer, replace(record, results=results))
            return read_result(folder)

        report_to = config.report_to if world.is_main else ()
        with stopping_on_signals(trainer) as stop, tracked(report_to, folder, record, len(trainer.log) + 1) as track:
            with display.progress(trainer.log, trainer.schedule.steps) as show:
                _train(job, trainer, folder, record, [show, track, *filter(None, [on_step])])
            result = world.from_main(finish)
        display.outcome(result)
        if world.is_main and not stop.requested:
            result = replace(result, samples=sample_answers(job, trainer, initial))
    return result


def _train(job: Job, trainer: Trainer, folder: Path, record: RunRecord, watchers: Sequence[OnStep]) -> None:
    """Step until the schedule or the patience is spent, evaluating, logging and saving on the way."""
    config, log, total = job.config, trainer.log, trainer.schedule.steps
    saved_at = time.monotonic()

    def due(every: int | None, number: int) -> bool:
        return every is not None and number % every == 0

    def save(state: TrainerState) -> None:
        if state.log:  # the engine's options change when it recovers from a lack of memory
            save_checkpoint(folder, job, trainer, job.record(trainer, record.base), state)

    while not trainer.finished and not (config.patience and evaluations_since_best(log) >= config.patience):
        number = len(log) + 1
        evaluates = bool(job.data.held_out) and (number == total or due(config.eval_every, number))
        # A step is complete only with its evaluation, so a signal during that goes back to before the update.
        before = trainer.state() if evaluates and job.world.is_main else None
        try:
            trainer.step()
            if evaluates:
                log[-1] = replace(log[-1], eval_loss=trainer.evaluate())
        except Abandoned:
            job.world.from_main(partial(save, before or trainer.state()))
            saved = f"Step {number - 1} is saved" if number > 1 else "No step was completed"
            raise Interrupted(
                f"Stopped by a signal. {saved}. To continue, repeat the command with --resume --output {quote(folder)}"
            ) from None
        if job.world.is_main:
            append_step(folder, log[-1])
            is_best = evaluates and config.keep == "best" and best_step(log) == number
            is_old = time.monotonic() - saved_at > 60 * config.save_minutes
            if due(config.save_every, number) or (number < total and (is_best or is_old)):
                save(trainer.state())
                saved_at = time.monotonic()
            for watcher in watchers:
                watcher(log[-1])
