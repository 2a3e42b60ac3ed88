"""`compare` and `inspect`: each runs an experiment and writes its reports."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from lora_ffn.config.history import with_old_defaults
from lora_ffn.config.inspect import InspectConfig
from lora_ffn.config.study import StudyConfig
from lora_ffn.config.train import TrainConfig
from lora_ffn.errors import LoraFfnError
from lora_ffn.experiments.folder import STUDY, begin_study, check_same_base, claimed_study, describe, read_study
from lora_ffn.experiments.inspection import Inspection, measure
from lora_ffn.experiments.progress import Progress
from lora_ffn.experiments.results import StudyResult, caveats, collect
from lora_ffn.experiments.runner import base_loader, run_trials
from lora_ffn.experiments.trials import Bench
from lora_ffn.experiments.variants import Given, plan_variants
from lora_ffn.inference.load import settled
from lora_ffn.inference.outputs import check_file
from lora_ffn.inference.rows import rows_or_paths
from lora_ffn.inference.score import Metric, check_replies, requested_metrics
from lora_ffn.reports.activations import draw_activity
from lora_ffn.reports.study import show_study, write_study
from lora_ffn.runs import is_run, read_run
from lora_ffn.storage import new_path
from lora_ffn.training.arguments import place, split_arguments
from lora_ffn.training.display import Display
from lora_ffn.training.world import World, join_world


def compare(
    config: TrainConfig | None = None,
    *,
    model: str | Path | PreTrainedModel | None = None,
    tokenizer: Any = None,
    data: Any = None,
    eval_data: Any = None,
    metrics: Metric | Sequence[Metric] | None = None,
    quiet: bool = False,
    **options: Any,
) -> StudyResult:
    """Train and score variants of one run, and recommend one. `options` are the fields of `StudyConfig`.

    `model`, `data` and `eval_data` are as in `finetune`. `metrics` are names, or functions
    `(prediction: str, references: list[str]) -> float`; the first decides.
    """
    paths, loaded, rows, eval_rows = split_arguments(model, tokenizer, data, eval_data)
    given = Given(loaded, tokenizer, rows, eval_rows)
    options |= paths
    stated = config.model_dump(include=set(StudyConfig.model_fields), exclude_unset=True) if config else {}
    asked = StudyConfig(**stated | options).read_from(config.config_file if config else None)
    world = place(join_world(), loaded)

    with ExitStack() as stack:
        folder = world.from_main(lambda: stack.enter_context(claimed_study(asked)))
        earlier = world.from_main(lambda: read_study(folder) if asked.resume else None)
        config = with_old_defaults(asked, earlier.settings) if earlier else asked
        # The first decides. The loss costs little, so it is always among them.
        named = requested_metrics(config.metrics if metrics is None else metrics, config.extract) | {"loss": "loss"}
        first_seed = earlier.first_seed if earlier else config.all_seeds[0]
        dates, known = (earlier.template_dates, earlier.data_fingerprints) if earlier else (None, [])
        variants = plan_variants(config, first_seed, given, World(world.device), world.is_main, dates, known)
        if list(named) != ["loss"]:  # scoring would find this out only after a trial has been trained
            check_replies([variants[0].scoring.conversation(row) for row in range(len(variants[0].scoring))])
        record = describe(config, variants, list(named), first_seed, earlier)
        display = Display(quiet or not world.is_main)
        progress = Progress(display, folder, variants, record, config.all_seeds, world.size)
        progress.plan(list(named))

        world.from_main(partial(begin_study, folder, config, variants, record))
        if not all(world.gather((folder / STUDY).exists())):
            raise LoraFfnError(f"Not every process can see {folder}. Put --output on a file system that they share.")
        bench = Bench(
            folder=folder,
            config=config,
            first_seed=first_seed,
            search=record.search,
            metrics=list(named.values()),
            base_for=base_loader(loaded),
            check_base=partial(check_same_base, folder),
            on_step=progress.on_step,
            on_trial=progress.on_trial,
        )
        rates = run_trials(bench, variants)
        in_memory = given.rows is not None or given.eval_rows is not None or not config.model
        result = collect(bench, variants, rates, next(iter(named)), in_memory)
        world.from_main(partial(write_study, result))
    for caveat in caveats(result) if world.is_main else ():
        logging.getLogger(__name__).warning(caveat)
    show_study(result, progress.display)
    return result


def inspect(
    target: str | Path | InspectConfig | None = None,
    *,
    model: Any = None,
    tokenizer: Any = None,
    data: Any = None,
    **options: Any,
) -> Inspection:
    """Measure the feed-forward blocks of a run, a named model or a loaded `model`, layer by layer.

    `options` are the fields of `InspectConfig`. Without `data`, a run is measured on its held-out rows.
    """
    rows, options = rows_or_paths(data, options)
    config, model = settled(InspectConfig, target, model, options)
    picture = Path(config.output).expanduser() if config.output else None
    if picture and picture.suffix.lower() != ".png":
        raise LoraFfnError(f"--output names the picture, so it must end in .png, and {picture} does not.")
    if picture:
        run = read_run(config.target) if config.target and is_run(config.target) else getattr(model, "record", None)
        check_file(picture, "--output", config, run, overwrite=config.overwrite)
    result = replace(measure(config, model, tokenizer, rows), picture=picture)
    if picture:
        with new_path(picture, overwrite=config.overwrite) as draft:
            draw_activity(result, draft)
    return result
