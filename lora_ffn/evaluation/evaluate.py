"""Score a run beside its base, a model alone, or several beside each other."""

from collections.abc import Callable, Sequence
from functools import partial
from os import PathLike
from os.path import expanduser
from typing import Any

from peft import PeftModel

from lora_ffn.config.inference import EvalConfig
from lora_ffn.data.corpus import Corpus
from lora_ffn.data.values import repeated
from lora_ffn.errors import LoraFfnError
from lora_ffn.evaluation.choose import (
    Metric,
    check_metrics,
    check_rewards_alone,
    fitting_metrics,
    generates,
    requested_metrics,
)
from lora_ffn.evaluation.endpoint import changed_replies, score_endpoint, unknown_target
from lora_ffn.evaluation.pairing import same_rows, unlike_metrics
from lora_ffn.evaluation.preferences import run_rewards
from lora_ffn.evaluation.results import Comparison, Evaluation
from lora_ffn.evaluation.rewards import score_rewards
from lora_ffn.evaluation.score import OpenEngine, lazy_engine, score
from lora_ffn.evaluation.scores import Scores
from lora_ffn.evaluation.tasks import check_replies
from lora_ffn.generation.answers import answer_reader
from lora_ffn.generation.decode import Progress, unreported
from lora_ffn.loading.arguments import Given, resolve_args
from lora_ffn.loading.rows import read_rows
from lora_ffn.loading.target import Loaded, Target, find_target, open_target
from lora_ffn.outputs.files import check_table, write_table
from lora_ffn.rewards.find import check_rows, find_rewards
from lora_ffn.terminal import printable

Measure = Callable[[Loaded, OpenEngine, Progress, bool], Scores]
"""The last argument says whether an adapter is on."""


def evaluate(
    target: Any = None,
    *others: str | PathLike[str],
    model: Any = None,
    tokenizer: Any = None,
    data: Any = None,
    metrics: Metric | Sequence[Metric] | None = None,
    progress: Progress = unreported,
    **options: Any,
) -> Evaluation | Comparison:
    """Score a run, a named model, or a loaded `model`. `options` are the fields of `EvalConfig`.

    Several runs, or a run and an `endpoint`, give a `Comparison`. `data` is paths or rows, as in `finetune`;
    without it, a run is scored on its held-out rows. `metrics` are names, or functions
    `(prediction: str, references: list[str])` that return a number or a dict of them, whose means are reported.
    `reward`, which may hold functions as in `finetune`, takes their place.
    """
    if isinstance(target, list | tuple):
        target, others = next(iter(target), None), (*target[1:], *others)
    config, given = resolve_args(
        EvalConfig, target, options | ({"others": others} if others else {}), model, tokenizer, data
    )
    asked = config.metrics if metrics is None else metrics
    named = requested_metrics(["loss"] if asked is None else asked, config.extract)
    check_rewards_alone(config, metrics)

    if config.endpoint_model and not config.endpoint:
        raise LoraFfnError("--endpoint-model needs --endpoint.")
    endpoint_alone = bool(config.endpoint and not (config.target or config.model) and given.model is None)
    names = _names(config)
    targets = _targets(names, config, given, endpoint_alone)
    corpora, left_out = _rows(targets, config, given)
    if config.reward:
        measures = _by_rewards(targets, corpora, config, given)
    else:
        named = _with_fitting(named, targets[0], corpora[0], config, stated=asked is not None)
        measures = [_by_metrics(*pair, config, named) for pair in zip(targets, corpora, strict=True)]

    result: Evaluation | Comparison
    remote = dict([score_endpoint(targets[0], corpora[0], named, config, progress)] if config.endpoint else [])
    if endpoint_alone:
        result = Evaluation(next(iter(remote.values())), None, left_out, config.worst)
    elif config.others or remote:
        runs = {
            name: _scored(found, config, given, measure, _prefixed(progress, name), base=False)[0]
            for name, found, measure in zip(names, targets, measures, strict=True)
        }
        result = _comparison(runs, remote, targets, corpora, left_out)
    else:
        result = Evaluation(
            *_scored(targets[0], config, given, measures[0], progress, base=config.base), left_out, config.worst
        )
    if config.predictions:
        write_table(config.predictions, result.table(), overwrite=config.overwrite)
    return result


def _names(config: EvalConfig) -> list[str]:
    names = [config.target or config.model or "model", *config.others]
    if config.others and not config.target:
        raise LoraFfnError("Name each run or model to compare, as in: lora-ffn eval runs/a runs/b")
    if twice := repeated(names):
        raise LoraFfnError(f"{twice[0]} is named twice. Name each run once.")
    return names


def _targets(names: list[str], config: EvalConfig, given: Given, endpoint_alone: bool) -> list[Target]:
    """One for each name, once it is clear that the predictions overwrite nothing of theirs."""
    configs = [config.replace(target=expanduser(name), others=[]) for name in names] if config.others else [config]
    targets = []
    for own in configs:
        targets.append(unknown_target(own) if endpoint_alone else find_target(own, given.model, given.tokenizer))
        if config.predictions:
            check_table(config.predictions, "--predictions", own, targets[-1].record, overwrite=config.overwrite)
    return targets


def _comparison(
    runs: dict[str, Scores],
    remote: dict[str, Scores],
    targets: list[Target],
    corpora: list[Corpus],
    left_out: dict[str, int],
) -> Comparison:
    """Of the other `runs` and the endpoint with the first run."""
    first, *others = runs
    unlike = {
        name: unlike_metrics((targets[0], found), (corpora[0], corpus))
        for name, found, corpus in zip(others, targets[1:], corpora[1:], strict=True)
    }
    changed = {name: changed_replies(targets[0], runs[first], scores) for name, scores in remote.items()}
    return Comparison(runs | remote, left_out, unlike | {name: {} for name in remote}, changed)


def _rows(targets: list[Target], config: EvalConfig, given: Given) -> tuple[list[Corpus], dict[str, int]]:
    """Each target's own tokens of the same rows, and the count of those left out by reason."""
    read = [read_rows(found, config, given.rows, "prompts" if config.reward else None) for found in targets]
    corpora, left_out = [corpus for corpus, _ in read], dict(read[0][1])
    if not config.others:
        return corpora, left_out
    held_out = not config.data and given.rows is None
    shared = same_rows(corpora, whole=not held_out and not any(own for _, own in read), held_out=held_out)
    if lost := len(corpora[0]) - len(shared[0]):
        left_out["not held out by every run" if held_out else "left out by another run"] = lost
    return shared, left_out


def _with_fitting(
    named: dict[str, Metric], found: Target, corpus: Corpus, config: EvalConfig, *, stated: bool
) -> dict[str, Metric]:
    """With what the answers call for, which costs nothing more once there are replies. `stated`: by the user."""
    check_metrics(named, corpus)
    added = ["loss"] * bool(config.predictions)
    if not config.extract and (generates(named) or not stated):
        added += fitting_metrics(corpus, answer_reader(found.chat.template))
    if (config.predictions or config.endpoint) and not (stated or generates(added)) and corpus.conversation(0).messages:
        added.append("chrf")
    return named | {name: name for name in added if name not in named}


def _by_metrics(found: Target, corpus: Corpus, config: EvalConfig, named: dict[str, Metric]) -> Measure:
    check_metrics(named, corpus)
    needed, prefers = "reward_accuracy" in named, corpus.kind in ("pairs", "labelled")
    rewards = run_rewards(found.record, config.reference, needed=needed) if prefers else None
    if generates(named):
        check_replies([corpus.conversation(0)])

    def measure(loaded: Loaded, engine: OpenEngine, progress: Progress, adapted: bool) -> Scores:
        if needed and not isinstance(loaded.model, PeftModel):
            raise LoraFfnError("reward_accuracy measures an adapter against its reference. Name a run folder.")
        scored = partial(score, options=config, engine=engine, row_losses=bool(config.predictions))
        return scored(loaded.model, loaded.chat, corpus, named, progress=progress, rewards=rewards if adapted else None)

    return measure


def _by_rewards(targets: list[Target], corpora: list[Corpus], config: EvalConfig, given: Given) -> list[Measure]:
    rewards = find_rewards(config, given.rewards)
    for corpus in corpora:
        check_rows(rewards, corpus)
    limits = (found.record.settings["max_new_tokens"] for found in targets if found.record)
    options = config.replace(max_new_tokens=config.max_new_tokens or max(filter(None, limits), default=None))

    def measure(corpus: Corpus, loaded: Loaded, engine: OpenEngine, progress: Progress, _: bool) -> Scores:
        return score_rewards(loaded.model, loaded.chat, corpus, rewards, options=options, progress=progress)

    return [partial(measure, corpus) for corpus in corpora]


def _scored(
    found: Target, config: EvalConfig, given: Given, measure: Measure, progress: Progress, *, base: bool
) -> tuple[Scores, Scores | None]:
    """The target's scores, and its base's. Its weights are let go on return, before the next target loads."""
    with open_target(found, given.model) as loaded:
        engine = lazy_engine(loaded.model, config)
        scores = measure(loaded, engine, progress, adapted := isinstance(loaded.model, PeftModel))
        if not (base and adapted):
            return scores, None
        with loaded.base():
            return scores, measure(loaded, engine, _prefixed(progress, "base"), False)


def _prefixed(progress: Progress, name: str) -> Progress:
    return lambda line: progress(f"{printable(name)}: {line}")
