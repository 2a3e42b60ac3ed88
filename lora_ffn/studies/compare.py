"""A study, from its options to its report."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from lora_ffn.config.history import with_old_defaults
from lora_ffn.config.study import StudyConfig
from lora_ffn.config.train import TrainConfig
from lora_ffn.distributed.world import World, join_world
from lora_ffn.errors import LoraFfnError
from lora_ffn.evaluation.choose import Metric, check_metrics, check_rewards_alone, generates, requested_metrics
from lora_ffn.evaluation.tasks import check_replies
from lora_ffn.loading.arguments import resolve_args
from lora_ffn.rewards.find import find_rewards
from lora_ffn.studies.folder import STUDY, begin_study, claimed_study, describe, read_study
from lora_ffn.studies.progress import Progress
from lora_ffn.studies.report import show_study, write_study
from lora_ffn.studies.results import StudyResult, VariantResult, caveats, collect, standings_of, variant_result
from lora_ffn.studies.runner import Runner
from lora_ffn.studies.standings import Standings, add_seeds
from lora_ffn.studies.trials import Study
from lora_ffn.studies.variants import plan_variants
from lora_ffn.training.display import Display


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
    asked, given = resolve_args(StudyConfig, config, options, model, tokenizer, data, eval_data)
    check_rewards_alone(asked, metrics)
    world = join_world().holding(given.model)

    with ExitStack() as stack:
        folder = world.from_main(lambda: stack.enter_context(claimed_study(asked)))
        earlier = world.from_main(lambda: read_study(folder) if asked.resume else None)
        config = with_old_defaults(asked, earlier.settings) if earlier else asked
        # The first decides. The loss costs little, so it is always among them.
        named = requested_metrics(config.metrics if metrics is None else metrics, config.extract) | {"loss": "loss"}
        first_seed = earlier.first_seed if earlier else config.all_seeds[0]
        stored = (earlier.template_dates, earlier.data_fingerprints, earlier.validates) if earlier else ()
        variants = plan_variants(config, first_seed, given, World(world.device), world.is_main, *stored)
        if (
            variants[0].test.kind in ("pairs", "labelled")
            and metrics is None
            and "metrics" not in asked.model_fields_set
        ):
            named = {"reward_accuracy": "reward_accuracy", **named}
        if config.reward:
            named = {"reward": "reward"}
        else:  # scoring would find faults only after a trial has been trained
            for variant in variants:
                check_metrics(named, variant.test)
            if generates(named):
                check_replies([variants[0].test.conversation(row) for row in range(len(variants[0].test))])
        record = describe(config, variants, list(named), first_seed, earlier)
        rewards = find_rewards(config, given.rewards) if config.reward else []
        display = Display(quiet or not world.is_main)
        study = Study(folder, config, first_seed, named, rewards)
        progress = Progress(display, study, variants, world.size)
        progress.plan(list(named))

        world.from_main(partial(begin_study, folder, config, variants, record))
        if not all(world.gather((folder / STUDY).exists())):
            raise LoraFfnError(f"Not every process can see {folder}. Put --output on a file system that they share.")
        runner = Runner(study, variants, given.model, progress)
        in_memory = given.rows is not None or given.eval_rows is not None or bool(given.rewards) or not config.model

        def results() -> list[VariantResult]:
            return [variant_result(study, v, runner.lrs[v.name], runner.counts[v.name], in_memory) for v in variants]

        def run(counts: dict[str, int]) -> Standings:
            runner.run(counts)
            return standings_of(study, results())

        # Every process reads the same finished trials, so all add the same seeds, and so does a resumed study.
        standings = add_seeds([variant.name for variant in variants], config, run)
        result = collect(study, variants[0], results(), standings)
        world.from_main(partial(write_study, result))
    for caveat in caveats(result) if world.is_main else ():
        logging.getLogger(__name__).warning(caveat)
    show_study(result, progress.display)
    return result
