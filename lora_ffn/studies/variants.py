"""From a study's options to the things that it compares, each checked before any weights load."""

import hashlib
import json
import logging
import math
from collections.abc import Container
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lora_ffn.config.base import Options, flag
from lora_ffn.config.data import DataOptions
from lora_ffn.config.model import ModelOptions
from lora_ffn.config.objective import RewardOptions
from lora_ffn.config.study import StudyConfig
from lora_ffn.config.train import RunOptions, SelectionOptions, TrainConfig
from lora_ffn.data.corpus import Corpus
from lora_ffn.data.prepare import PreparedData
from lora_ffn.distributed.world import World
from lora_ffn.errors import LoraFfnError
from lora_ffn.loading.arguments import Given
from lora_ffn.objectives.table import asked_rows
from lora_ffn.terminal import quote
from lora_ffn.training.job import Job, plan_job
from lora_ffn.training.schedule import FEWEST_STEPS, Schedule

REPEAT = "repeat.yaml"
_SAME_FOR_ALL = (
    *RunOptions.model_fields,
    *SelectionOptions.model_fields,
    *RewardOptions.model_fields,
    "seed",
    "split_seed",
)


@dataclass(frozen=True)
class Variant:
    name: str
    job: Job
    lrs: list[float]
    validation: Corpus
    test: Corpus

    def trial(self, lr: float, seed: int) -> Job:
        return replace(self.job, config=self.job.config.replace(lr=lr, seed=seed))


def plan_variants(
    study: StudyConfig,
    first_seed: int,
    given: Given,
    world: World,
    notify: bool,
    dates: dict[str, str | None] | None = None,
    fingerprints: Container[str] = (),
    validates: bool | None = None,
) -> list[Variant]:
    """Variants that read the data alike share its tokens.

    `dates` and `fingerprints` are a resumed study's, and `validates` is whether it set rows aside to choose rates.
    """
    split_seed = first_seed if study.split_seed is None else study.split_seed
    base = TrainConfig.part_of(
        study, seed=first_seed, split_seed=split_seed, output=None, resume=False, overwrite=False
    )
    if not study.reward:  # then it is only for scoring
        base = base.replace(max_new_tokens=None)
    prepared: dict[str, PreparedData] = {}

    def plan(config: TrainConfig) -> Job:
        key = key_of(config, DataOptions) + f"{config.model}@{config.revision} {asked_rows(config, given)}"
        rows = prepared.get(key, given.rows)
        job = plan_job(config, world, replace(given, rows=rows), fingerprints=fingerprints)
        prepared[key] = job.data
        return replace(job, exact=True)  # as the command that repeats a trial is, which names its dtype

    jobs, one_epoch = {}, _takes_one_epoch(study)
    for name, changes in (study.variants or _grid(study)).items():
        try:
            config = _changed(base, changes, given)
            if dates and not config.template_date:  # today's date would change the tokens
                config = config.replace(template_date=dates.get(name, next(filter(None, dates.values()), None)))
            if config.optimizer != "adamw":  # the rows that score a trial must not choose its adapter
                config = config.replace(eval_every=0)
            if study.equal == "parameters":
                config = config.replace(budget=plan(config.replace(strategy=base.strategy)).plan.trainable)
            job = plan(config)
            if one_epoch:  # planned again, because the default rate follows the length
                job = plan(config.replace(epochs=math.ceil(FEWEST_STEPS / job.schedule.steps_per_epoch)))
        except LoraFfnError as error:
            raise LoraFfnError(f'Variant "{name}": {error}' if study.variants else str(error)) from None
        if config.budget and not config.init_adapter:
            job = replace(job, config=job.config.replace(budget=None, rank=job.plan.rank, alpha=job.plan.alpha))
        lr = job.schedule.peak_lr
        lrs = [lr] if "lr" in changes else study.lrs_for(config.optimizer, lr)
        jobs[name if study.variants else f"{config.strategy}-r{job.plan.rank}"] = job, lrs

    sizes = _validation_rows(study, list(jobs.values()), base, validates), study.score_rows
    variants = [Variant(name, job, lrs, *_held_out(job, *sizes, split_seed)) for name, (job, lrs) in jobs.items()]
    for notice in dict.fromkeys(notice for data in prepared.values() for notice in data.notices if notify):
        logging.getLogger(__name__).warning(notice)
    return variants


def key_of(config: TrainConfig, part: type[Options]) -> str:
    return config.model_dump_json(include=set(part.model_fields))


def _takes_one_epoch(study: StudyConfig) -> bool:
    """Where no length is named, three seeds of one epoch say more than one seed of three. AdamW is too slow for it."""
    named = {name.replace("-", "_") for changes in study.variants.values() for name in changes}
    return study.optimizer != "adamw" and not (study.epochs or study.max_steps or named & {"epochs", "max_steps"})


def _validation_rows(
    study: StudyConfig, jobs: list[tuple[Job, list[float]]], base: TrainConfig, validates: bool | None
) -> int:
    """Where no rate is to be chosen, all held-out rows can score the trials."""
    searches = any(len(lrs) > 1 for _, lrs in jobs)
    if validates is None:
        may_search = searches or study.lrs or study.optimizer == "adamw"
        validates = bool(may_search if study.choose_rows is None else study.choose_rows)
    if searches and not validates:
        raise LoraFfnError(
            "This study sets no rows aside to choose among rates. Pass one rate in --lrs, or start a new study in "
            "another --output without --choose-rows 0."
        )
    if not validates or study.choose_rows is not None:
        return study.choose_rows or 0
    first = jobs[0][0]
    steps = first.schedule.steps if _takes_one_epoch(study) else Schedule(base, len(first.data.train)).steps
    return min(256, max(32, steps * base.batch_size // 20))


def _grid(study: StudyConfig) -> dict[str, dict[str, Any]]:
    ranks = study.ranks or [study.rank]
    return {f"{name}-r{rank}": {"strategy": name, "rank": rank} for name in study.strategies for rank in ranks}


def _changed(base: TrainConfig, changes: dict[str, Any], given: Given) -> TrainConfig:
    changes = {name.replace("-", "_"): value for name, value in changes.items()}
    for name in changes:
        if name in _SAME_FOR_ALL:
            raise LoraFfnError(f"{flag(name)} is the same for all variants. Set it for the whole study.")
        if name in ModelOptions.model_fields and given.model is not None:
            raise LoraFfnError(f"{flag(name)} cannot change a loaded model. Pass the model's name instead.")
        rows = given.eval_rows if name == "eval_data" else given.rows
        if name in ("data", "eval_data") and rows is not None:
            raise LoraFfnError(f"{flag(name)} cannot replace rows from Python. Give each variant its file.")
    config = base.replace(**changes)
    if "alpha" in changes:
        return config
    return config.replace(alpha=base.alpha * (config.rank / base.rank) ** (0.5 if config.rslora else 1))


def _held_out(job: Job, validation_rows: int, test_rows: int, seed: int) -> tuple[Corpus, Corpus]:
    """The validation rows and the test rows, with no prompt among both."""
    if held_out := job.data.held_out:
        test, validation = held_out.split(0.5 if validation_rows else 0, seed, validation_rows)
        if len(test) > test_rows:
            _, test = test.split(test_rows / len(test), seed)
        if test and (validation if validation_rows else len(set(test.groups)) > 1):
            return validation, test
    raise LoraFfnError(
        "A study needs held-out rows with at least two different prompts. Pass --eval-data, or raise --eval-fraction."
    )


def fingerprint_of_test_rows(variant: Variant, by_tokens: bool) -> str:
    """Equal for variants whose scores can be paired: the same replies in the same order, or the same learned tokens."""
    digest, rows = hashlib.sha256(), variant.test
    for row in range(len(rows)):
        conversation = rows.conversation(row)
        replies = [message for message in conversation.messages if message["role"] == "assistant"]
        labels = [[label for label in example.labels if label >= 0] for example in rows[row]]
        digest.update(
            json.dumps(
                labels if by_tokens or conversation.example else [conversation.text, replies, conversation.columns]
            ).encode()
        )
    return digest.hexdigest()[:16]


def train_options(config: TrainConfig) -> dict[str, Any]:
    """The options with which `finetune` repeats a trial."""
    changed = config.model_dump(exclude_defaults=True, exclude=set(RunOptions.model_fields))
    return config.model_dump(include={"model", "strategy", "rank", "alpha", "lr", "seed"}) | changed


def needs_config_file(options: dict[str, Any]) -> bool:
    """Whether flags cannot give these options on one line that every shell reads alike: a line break, or no value."""
    return None in options.values() or not train_command(options).isprintable()


def repeat_command(options: dict[str, Any], trial: Path) -> str:
    return train_command({"config": trial / REPEAT} if needs_config_file(options) else options)


def train_command(options: dict[str, Any]) -> str:
    words = ["lora-ffn", "train"]
    for name, value in options.items():
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
        elif isinstance(value, list):
            words += [flag(name), *value]
        else:
            text = json.dumps(value) if isinstance(value, dict) else str(value)
            words += [f"{flag(name)}={text}"] if text.startswith("-") else [flag(name), text]
    return " ".join(map(quote, words))
