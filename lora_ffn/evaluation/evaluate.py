"""Score a run beside its base, or a model alone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from peft import PeftModel

from lora_ffn.config.inference import EvalConfig
from lora_ffn.errors import LoraFfnError
from lora_ffn.evaluation.metrics import Interval
from lora_ffn.evaluation.preferences import run_rewards
from lora_ffn.evaluation.rewards import score_rewards
from lora_ffn.evaluation.score import (
    Metric,
    Scores,
    check_metrics,
    check_replies,
    check_rewards_alone,
    generates,
    requested_metrics,
    score,
)
from lora_ffn.generation.decode import Progress, unreported
from lora_ffn.loading.arguments import Given, resolve_args
from lora_ffn.loading.rows import read_rows
from lora_ffn.loading.target import Loaded, Target, find_target, open_target
from lora_ffn.outputs.files import check_table, write_table
from lora_ffn.rewards.find import check_rows, find_rewards


@dataclass(frozen=True)
class Evaluation:
    scores: Scores
    base: Scores | None
    """The same rows with the adapter off. None for a bare model, or with `base=False`."""
    left_out: dict[str, int]
    """The number of rows that could not be scored, by reason."""

    @property
    def totals(self) -> dict[str, float]:
        return self.scores.totals

    def changes(self) -> dict[str, tuple[float, Interval | None]]:
        """Each metric less the base's, with its paired interval."""
        before, after = self.base.tallies if self.base else {}, self.scores.tallies
        both = (name for name in before if name in after)
        return {name: (after[name].value - before[name].value, after[name].gain_over(before[name])) for name in both}

    def summary(self) -> dict[str, Any]:
        """What `lora-ffn eval --json` prints."""
        summary = _summary(self.scores) | {"rows": self.scores.rows, "left_out": self.left_out}
        if self.base:
            changes = {name: change for name, (change, _) in self.changes().items()}
            intervals = {name: interval for name, (_, interval) in self.changes().items()}
            summary |= {"base": _summary(self.base), "change": changes | {"intervals": intervals}}
        return summary

    def table(self) -> list[dict[str, Any]]:
        """A row for each distinct prompt."""
        rows = [
            {"prompt": p.prompt, "prediction": p.text, "references": p.references, **p.scores, "cut_off": p.cut_off}
            for p in self.scores.predictions
        ]
        for row, base in zip(rows, self.base.predictions if self.base else [], strict=False):
            row |= {"base_prediction": base.text} | {f"base_{name}": value for name, value in base.scores.items()}
        return rows


def _summary(scores: Scores) -> dict[str, Any]:
    summary = scores.totals | {"intervals": {name: estimate.interval() for name, estimate in scores.tallies.items()}}
    if scores.predictions:
        return summary | {"prompts": len(scores.predictions), "cut_off": sum(p.cut_off for p in scores.predictions)}
    return summary


def evaluate(
    target: str | Path | EvalConfig | None = None,
    *,
    model: Any = None,
    tokenizer: Any = None,
    data: Any = None,
    metrics: Metric | Sequence[Metric] | None = None,
    progress: Progress = unreported,
    **options: Any,
) -> Evaluation:
    """Score a run folder, a named model, or a loaded `model`. `options` are the fields of `EvalConfig`.

    `data` is paths, a `Dataset` or a list of dicts; without it, a run is scored on its held-out rows. `metrics` are
    names, or functions `(prediction: str, references: list[str]) -> float` whose mean is reported.
    `reward`, which may hold functions as in `finetune`, takes their place.
    """
    config, given = resolve_args(EvalConfig, target, options, model, tokenizer, data)
    named = requested_metrics(config.metrics if metrics is None else metrics, config.extract)
    check_rewards_alone(config, metrics)
    if config.predictions and not (generates(named) or config.reward):
        raise LoraFfnError("The loss alone generates no --predictions. Add exact_match, bleu or chrf to --metrics.")

    found = find_target(config, given.model, tokenizer)
    if config.predictions:
        check_table(config.predictions, "--predictions", config, found.record, overwrite=config.overwrite)
    result = (
        _by_rewards(found, config, given, progress)
        if config.reward
        else _by_metrics(found, config, given, named, progress)
    )
    if config.predictions:
        write_table(config.predictions, result.table(), overwrite=config.overwrite)
    return result


def _by_rewards(found: Target, config: EvalConfig, given: Given, progress: Progress) -> Evaluation:
    rewards = find_rewards(config, given.rewards)
    corpus, left_out = read_rows(found, config, given.rows, "prompts")
    check_rows(rewards, corpus)
    if found.record and not config.max_new_tokens:
        config = config.replace(max_new_tokens=found.record.settings["max_new_tokens"])
    with open_target(found, given.model) as loaded:
        measure = partial(score_rewards, loaded.model, loaded.chat, corpus, rewards, options=config)
        return Evaluation(measure(progress=progress), _of_base(loaded, config, measure, progress), left_out)


def _of_base(loaded: Loaded, config: EvalConfig, measure: Callable[..., Scores], progress: Progress) -> Scores | None:
    if not (config.base and isinstance(loaded.model, PeftModel)):
        return None
    with loaded.base():
        return measure(progress=lambda line: progress(f"base: {line}"))


def _by_metrics(
    found: Target, config: EvalConfig, given: Given, named: dict[str, Metric], progress: Progress
) -> Evaluation:
    corpus, left_out = read_rows(found, config, given.rows)
    check_metrics(named, corpus)
    needed, prefers = "reward_accuracy" in named, corpus.kind in ("pairs", "labelled")
    rewards = run_rewards(found.record, config.reference, needed=needed) if prefers else None
    if generates(named):
        check_replies([corpus.conversation(0)])
    with open_target(found, given.model) as loaded:
        measure = partial(score, loaded.model, loaded.chat, corpus, list(named.values()), options=config, engine=config)
        if not isinstance(loaded.model, PeftModel):
            if needed:
                raise LoraFfnError("reward_accuracy measures an adapter against its reference. Name a run folder.")
            rewards = None
        scores = measure(progress=progress, rewards=rewards)
        return Evaluation(scores, _of_base(loaded, config, measure, progress), left_out)
