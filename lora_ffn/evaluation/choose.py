"""Which metrics to measure: those that the user names, and those that the answers call for."""

import random
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from lora_ffn.config.inference import METRICS, EvalConfig
from lora_ffn.config.study import StudyConfig
from lora_ffn.data.corpus import Corpus
from lora_ffn.errors import LoraFfnError, did_you_mean
from lora_ffn.evaluation.custom import Function, check_signature
from lora_ffn.evaluation.fields import are_json
from lora_ffn.evaluation.labels import are_labels
from lora_ffn.generation.answers import answer_pattern
from lora_ffn.rewards.find import load_function

Metric = str | Function
SAMPLE = 2000  # rows that show what the answers are like
_BY_LOGPROBS = ("loss", "reward_accuracy")  # the metrics that need no generation
_TAKEN = (*_BY_LOGPROBS, "perplexity", "rows", "prompts", "base", "change", "intervals", "labels", "worst")
_CHOICES = f"Choose from {', '.join(METRICS)}, or name your own as FILE.py:FUNCTION."


def requested_metrics(metrics: Metric | Sequence[Metric], extract: str | None) -> dict[str, Metric]:
    """A caller's metrics by name, checked before any work is done. A user's files are run here."""
    named: dict[str, Metric] = {}
    for spec in [metrics] if isinstance(metrics, str) or callable(metrics) else metrics:
        metric: Metric = spec
        if callable(spec):
            name = getattr(spec, "__name__", type(spec).__name__)
        elif spec in METRICS:
            name = spec
        elif ":" in str(spec):
            name, metric = spec.rpartition(":")[2], load_function(spec, "--metrics")
        else:
            raise LoraFfnError(f'There is no metric "{spec}".{did_you_mean(str(spec), METRICS)} {_CHOICES}')
        if named.setdefault(name, metric) != metric or (callable(metric) and name in _TAKEN):
            raise LoraFfnError(f'The metric name "{name}" is taken. Define the function under another name.')
        if callable(metric):
            check_signature(name, metric)
    if not named:
        raise LoraFfnError(f"--metrics is empty. {_CHOICES}")
    if answer_pattern(extract) and "exact_match" not in named:
        raise LoraFfnError("--extract finds the answer for exact match. Add exact_match to --metrics.")
    return named


def fitting_metrics(corpus: Corpus, final_text: Callable[[str], str]) -> list[str]:
    """Those for JSON, those for labels, or none. `final_text` takes the reasoning off a reply."""
    answers = _answers(corpus, final_text)
    if answers and are_json(answers):
        return ["field_accuracy"]
    return ["exact_match", "label_accuracy"] if are_labels(answers) else []


def _answers(corpus: Corpus, final_text: Callable[[str], str]) -> list[str]:
    """Of rows drawn at random. Empty if one of them has no messages."""
    rows = random.Random(0).sample(range(len(corpus)), min(len(corpus), SAMPLE))
    chats = [corpus.conversation(row) for row in rows if corpus.good[row]]
    if not all(chat.messages for chat in chats):
        return []
    return [final_text(chat.messages[turn]["content"]) for chat in chats for turn in chat.learned_turns]


def generates(named: Iterable[str]) -> bool:
    return any(name not in _BY_LOGPROBS for name in named)


def check_metrics(named: Collection[str], corpus: Corpus) -> None:
    """Refuse metrics that these rows cannot give, before any weights load."""
    if "reward_accuracy" in named and corpus.kind not in ("pairs", "labelled"):
        raise LoraFfnError("reward_accuracy needs pairs, or replies labelled good or bad. Choose other --metrics.")
    if corpus.kind == "prompts":
        raise LoraFfnError("These rows are prompts, so pass --reward. It is never taken from a run folder.")
    if not any(corpus.good):
        raise LoraFfnError("Every reply to score is labelled bad, so there is none to compare with. Add good ones.")


def check_rewards_alone(options: EvalConfig | StudyConfig, metrics: Any) -> None:
    """`metrics` are a caller's."""
    if options.reward and (metrics is not None or "metrics" in options.model_fields_set or options.extract):
        raise LoraFfnError("--reward takes the place of --metrics and --extract. Add exact_match to --reward instead.")
    if options.reward and getattr(options, "endpoint", None):
        raise LoraFfnError("--reward cannot score an --endpoint. Use --metrics, which takes FILE.py:FUNCTION too.")
    if options.reward_weights and not options.reward:
        raise LoraFfnError("--reward-weights needs --reward.")
