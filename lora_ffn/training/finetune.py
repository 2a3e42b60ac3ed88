"""A training run, from its options to its folder."""

import logging
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from lora_ffn.config.train import TrainConfig
from lora_ffn.distributed.world import World, join_world
from lora_ffn.generation.samples import FEWEST_TOKENS, FEWEST_UNTRAINED_TOKENS, sample_answers
from lora_ffn.loading.arguments import resolve_args
from lora_ffn.objectives import Objective
from lora_ffn.optimizers import MakeOptimizer
from lora_ffn.runs.integrity import check_run_files
from lora_ffn.runs.record import RunRecord, is_run, read_run
from lora_ffn.training.checkpoints import newest_checkpoint, restore_best
from lora_ffn.training.display import Display
from lora_ffn.training.drift import drift
from lora_ffn.training.folder import append_step, begin_run, check_replaceable, claimed_run, finish_run
from lora_ffn.training.job import Job, load_base, open_trainer, plan_job
from lora_ffn.training.loop import Tensors, Trainer
from lora_ffn.training.results import RunResult, Sample, read_result, summarize
from lora_ffn.training.resume import check_same_run, inherit
from lora_ffn.training.run import OnStep, train
from lora_ffn.training.stopping import stopping_on_signals
from lora_ffn.training.trackers import check_installed, tracked


def finetune(
    config: TrainConfig | None = None,
    *,
    model: str | Path | PreTrainedModel | None = None,
    tokenizer: PreTrainedTokenizerBase | None = None,
    data: Any = None,
    eval_data: Any = None,
    objective: str | Objective | None = None,
    make_optimizer: MakeOptimizer | None = None,
    on_step: OnStep | None = None,
    quiet: bool = False,
    world: World | None = None,
    **options: Any,
) -> RunResult:
    """Train an adapter and write its run folder. `options` are the fields of `TrainConfig`, and override `config`.

    `model` is a name, a folder or a loaded model, which is left as it was found. `data` and `eval_data` are paths, a
    DataFrame, a `datasets.Dataset`, a list of dicts or of chats, or a list of such tables.
    `on_step` is called with each `Step`, on the main process.
    `objective` is a name, or like `make_optimizer` a function of your own, in place of the built-in ones.
    `reward` may hold functions as well as names.
    """
    if objective is not None:
        options["objective"] = "auto" if callable(objective) else objective
    asked, given = resolve_args(TrainConfig, config, options, model, tokenizer, data, eval_data)
    given = replace(given, objective=objective if callable(objective) else None, make_optimizer=make_optimizer)
    world = (world or join_world()).holding(given.model)
    display = Display(quiet or not world.is_main)
    check_installed(asked.report_to)

    with ExitStack() as stack:
        # Only the main process touches the folder, so machines need no file system in common.
        folder = world.from_main(lambda: stack.enter_context(claimed_run(asked)))
        earlier = world.from_main(lambda: read_run(folder) if asked.resume and is_run(folder) else None)
        config = (inherit(asked, earlier) if earlier else asked).replace(output=folder)
        world.from_main(partial(check_replaceable, folder, config))
        known = [earlier.data_fingerprint] if earlier else []
        if make_optimizer and "optimizer" not in asked.model_fields_set:  # Muon's default rate suits no other rule
            config = config.replace(optimizer="adamw")
        job = plan_job(config, world, given, fingerprints=known)
        if earlier:
            check_same_run(folder, job.record(), earlier)
        if earlier and earlier.results:
            world.from_main(lambda: check_run_files(folder))
            display.show({"Resume": f"nothing to do: the run in {folder} has finished"})
            result = world.from_main(lambda: read_result(folder))
            display.outcome(result, job.objective.shown)
        else:
            result = _run(job, given.model, folder, earlier, display, on_step)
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
        display.token_rows(record.adapter)
        display.show({"Engine": trainer.engine.description})
        if earlier:
            check_same_run(folder, record, earlier)  # now that the weights can be compared too
        initial = trainer.adapter()
        before = trainer.held_out_figures() if job.data.held_out else {}
        if state:
            trainer.load(state)
        if config.resume:
            display.show(
                {"Resume": f"after step {len(state.log)}" if state else "no checkpoint yet: starting at step 1"}
            )
        world.from_main(lambda: begin_run(folder, record, trainer.log))

        def finish() -> RunResult:
            kept = restore_best(folder, trainer) if config.keep == "best" else len(trainer.log)
            results = summarize(trainer, kept, before, job.data.demo)
            results["drift"] = None if config.shard else drift(trainer.model, job.data.tokenizer)
            finish_run(folder, job, trainer, replace(record, results=results))
            return read_result(folder)

        report_to = config.report_to if world.is_main else ()
        with (
            stopping_on_signals(trainer.engine, world) as stop,
            tracked(report_to, folder, record, len(trainer.log) + 1) as track,
        ):
            with display.progress(trainer.log, trainer.schedule.steps, job.objective.shown) as show:
                train(
                    job,
                    trainer,
                    folder,
                    record.base,
                    [partial(append_step, folder), show, track, *filter(None, [on_step])],
                )
            result = world.from_main(finish)
        display.outcome(result, job.objective.shown)
        if world.is_main and not stop.requested:
            result = replace(result, samples=_samples(job, trainer, initial))
    return result


def _samples(job: Job, trainer: Trainer, initial: Tensors) -> list[Sample]:
    """Answers with the `initial` adapter and with the trained one. One process cannot run a sharded model alone."""
    config, answers = job.config, []
    if not job.data.held_out or config.shard:
        return []
    rows = job.data.held_out.without_bad()
    for adapter, fewest in ((initial, FEWEST_UNTRAINED_TOKENS), (trainer.adapter(), FEWEST_TOKENS)):
        trainer.load_adapter(adapter)
        answers.append(sample_answers(trainer.model, job.chat, rows, config.samples, config.sample_tokens, fewest))
    return [
        Sample(before.prompt, before.expected, before.reply, after.reply)
        for before, after in zip(*answers, strict=True)
    ]
