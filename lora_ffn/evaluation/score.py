"""Score one model on one corpus."""

import json
import math
import random
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress, takewhile
from typing import Any, get_args

import torch
from torch import nn

from lora_ffn.config.engine import EngineOptions
from lora_ffn.config.inference import EvalConfig, MetricName, ScoreOptions
from lora_ffn.config.study import StudyConfig
from lora_ffn.data.chat.format import ChatFormat, Question
from lora_ffn.data.conversation import Conversation, last_text
from lora_ffn.data.corpus import Corpus
from lora_ffn.data.example import IGNORE
from lora_ffn.engine.base import Engine
from lora_ffn.engine.select import open_engine
from lora_ffn.errors import LoraFfnError, did_you_mean
from lora_ffn.evaluation.metrics import ANY, SHARE, Estimate, estimate, overlap
from lora_ffn.evaluation.preferences import Rewards, score_preferences
from lora_ffn.generation.answers import answer_pattern, answer_reader, extracted, written_calls
from lora_ffn.generation.decode import Progress, complete, reply_text, unreported, was_cut_off

Metric = str | Callable[[str, list[str]], float]
_BY_LOGPROBS = ("loss", "reward_accuracy")  # the metrics that need no generation
_LOSS_ROWS = 256  # held in memory at once
_WORKING_TOKENS = 512  # room for the working in front of a bare answer that --extract finds


@dataclass(frozen=True)
class Prediction:
    prompt: str
    """The last message before the reply."""
    text: str
    references: list[str]
    cut_off: bool
    """The reply reached the limit of new tokens."""
    scores: Mapping[str, float | None]
    """Exact match and the caller's own metrics, or the rewards, for this reply."""


@dataclass(frozen=True)
class Scores:
    rows: int
    tallies: dict[str, Estimate]
    predictions: list[Prediction]
    """One for each distinct prompt. Empty if only the loss was measured."""

    @property
    def totals(self) -> dict[str, float]:
        totals = {}
        for name, result in self.tallies.items():
            totals[name] = result.value
            if name == "loss":
                totals["perplexity"] = perplexity(result.value)
        return totals


@dataclass(frozen=True)
class _Task:
    """A distinct prompt, with the replies of every row that has it."""

    prompt: str
    prompt_ids: tuple[int, ...]
    unit: int
    references: list[str]
    calls_tools: bool


def perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))


def requested_metrics(metrics: Metric | Sequence[Metric], extract: str | None) -> dict[str, Metric]:
    """A caller's metrics by name, checked before any work is done."""
    named: dict[str, Metric] = {}
    known = get_args(MetricName)
    for metric in [metrics] if isinstance(metrics, str) or callable(metrics) else metrics:
        if not callable(metric) and metric not in known:
            raise LoraFfnError(
                f'There is no metric "{metric}".{did_you_mean(str(metric), known)} Choose from {", ".join(known)}.'
            )
        name = metric if isinstance(metric, str) else getattr(metric, "__name__", type(metric).__name__)
        if named.setdefault(name, metric) != metric or (callable(metric) and name in (*_BY_LOGPROBS, "perplexity")):
            raise LoraFfnError(f'The metric name "{name}" is taken. Define the function under another name.')
    if not named:
        raise LoraFfnError(f"--metrics is empty. Choose from {', '.join(known)}.")
    if answer_pattern(extract) and "exact_match" not in named:
        raise LoraFfnError("--extract finds the answer for exact match. Add exact_match to --metrics.")
    return named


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
    if options.reward_weights and not options.reward:
        raise LoraFfnError("--reward-weights needs --reward.")


def drawn_rows(corpus: Corpus, options: ScoreOptions) -> list[int]:
    rows = list(range(len(corpus)))
    return sorted(random.Random(options.seed).sample(rows, min(len(rows), options.limit))) if options.limit else rows


def score(
    model: nn.Module,
    chat: ChatFormat,
    corpus: Corpus,
    metrics: Sequence[Metric] = ("loss",),
    *,
    options: ScoreOptions | None = None,
    engine: Engine | EngineOptions | None = None,
    progress: Progress = unreported,
    rewards: Rewards | None = None,
) -> Scores:
    """Metrics are names, or functions of a prediction and its references. Replies are generated greedily.

    Of preference rows, the chosen or good replies are the references and give the loss.
    """
    options = options or ScoreOptions()
    named = requested_metrics(metrics, options.extract)
    pattern = answer_pattern(options.extract)
    drawn = corpus.select(rows := drawn_rows(corpus, options))
    conversations = [corpus.conversation(row) for row in rows]
    numbers: dict[str, int] = {}
    units = [numbers.setdefault(_asked(conversation), len(numbers)) for conversation in conversations]

    tallies: dict[str, Estimate] = {}
    predictions: list[Prediction] = []
    if on_replies := {name: metric for name, metric in named.items() if generates([name])}:
        check_metrics(on_replies, drawn)
        good = list(compress(conversations, drawn.good)), list(compress(units, drawn.good))
        tasks = _tasks(chat, corpus.without_bad(), *good)
        tallies, predictions = _score_replies(model, chat, tasks, on_replies, pattern, options, progress)
    if len(on_replies) < len(named):
        if not isinstance(engine, Engine):
            engine = open_engine(model, engine or EngineOptions(), longest=drawn.longest, training=False)
        if corpus.kind in ("pairs", "labelled"):
            tallies |= score_preferences(engine, drawn, units, rewards, progress)
        else:
            tallies["loss"] = _loss(engine, corpus, rows, units, progress)
    if not all(math.isfinite(tally.value) for tally in tallies.values()):
        raise LoraFfnError("The loss is not finite. If the model runs in float16, pass --dtype float32 or bfloat16.")
    return Scores(len(rows), {name: tallies[name] for name in named if name in tallies} | tallies, predictions)


def _loss(engine: Engine, corpus: Corpus, rows: list[int], units: list[int], progress: Progress) -> Estimate:
    counts, owners = [], []
    for start in range(0, len(rows), _LOSS_ROWS):
        progress(f"loss of {start:,} of {len(rows):,} rows")
        part = [
            (example, units[i]) for i in range(len(rows))[start : start + _LOSS_ROWS] for example in corpus[rows[i]]
        ]
        losses = torch.stack([-own.sum() for own in engine.logprobs([example for example, _ in part])]).tolist()
        counts += [(loss, example.label_count) for loss, (example, _) in zip(losses, part, strict=True)]
        owners += [unit for _, unit in part]
    return estimate(counts, owners, limits=(0, math.inf))


def _asked(conversation: Conversation) -> str:
    """What rows must share to count as one draw in a confidence interval."""
    if conversation.example:
        return str(conversation.example.input_ids)
    return conversation.text or json.dumps([m for m in conversation.messages if m["role"] != "assistant"])


def _opening(conversation: Conversation) -> str:
    return json.dumps(list(takewhile(lambda message: message["role"] != "assistant", conversation.messages)))


def check_replies(conversations: list[Conversation]) -> None:
    if any(conversation.text is not None for conversation in conversations):
        raise LoraFfnError("Plain text has no replies to compare with. Score it with --metrics loss.")
    if any(conversation.example for conversation in conversations):
        raise LoraFfnError("Pre-tokenized rows have no replies to compare with. Score them with --metrics loss.")


def _tasks(chat: ChatFormat, corpus: Corpus, drawn: list[Conversation], units: list[int]) -> list[_Task]:
    check_replies(drawn)
    asked: dict[tuple[int, ...], tuple[str, int]] = {}
    replies: dict[tuple[int, ...], list[tuple[Question, Conversation]]] = {}
    for conversation, unit in zip(drawn, units, strict=True):
        for question in chat.questions(conversation):
            key = tuple(question.prompt_ids)
            asked.setdefault(key, (last_text(question.history), unit))
            replies.setdefault(key, []).append((question, conversation))
    # A prompt keeps all its references, also those in rows that were not drawn.
    if len(drawn) < len(corpus):
        openings = set(map(_opening, drawn))
        for conversation in map(corpus.conversation, range(len(corpus))):
            if conversation.text is None and _opening(conversation) in openings and conversation not in drawn:
                for question in chat.questions(conversation):
                    replies.get(tuple(question.prompt_ids), []).append((question, conversation))
    return [
        _Task(
            prompt,
            key,
            unit,
            list(dict.fromkeys(_reference(chat, *reply) for reply in replies[key])),
            any(question.reply.get("tool_calls") for question, _ in replies[key]),
        )
        for key, (prompt, unit) in asked.items()
    ]


def _reference(chat: ChatFormat, question: Question, conversation: Conversation) -> str:
    """The reply as the model should write it. Only the template knows how calls and reasoning are spelt."""
    reply = question.reply
    if not any(reply.get(part) for part in ("tool_calls", "reasoning_content")):
        return reply["content"]
    example = chat.encode(Conversation(messages=[*question.history, reply], tools=conversation.tools))[-1]
    ids = [token for token in example.labels[len(question.prompt_ids) :] if token != IGNORE]
    return reply_text(chat.tokenizer, list(takewhile(lambda token: token not in chat.stop_ids, ids)))


def _score_replies(
    model: nn.Module,
    chat: ChatFormat,
    tasks: list[_Task],
    metrics: dict[str, Metric],
    pattern: re.Pattern[str] | None,
    options: ScoreOptions,
    progress: Progress,
) -> tuple[dict[str, Estimate], list[Prediction]]:
    final_text = answer_reader(chat.template)
    references = [[final_text(reference) for reference in task.references] for task in tasks]
    limit = options.max_new_tokens or _room(chat, tasks, references, pattern)
    prompts = [task.prompt_ids for task in tasks]
    replies = complete(
        model, prompts, chat.stop_ids, max_new_tokens=limit, batch_size=options.batch_size, progress=progress
    )
    written = [reply_text(chat.tokenizer, reply) for reply in replies]
    texts = [final_text(text) for text in written]

    units = [task.unit for task in tasks]
    tallies, each = {}, {}
    for name, metric in metrics.items():
        if callable(metric):
            each[name] = [_checked(name, metric(*pair)) for pair in zip(texts, references, strict=True)]
        elif metric == "exact_match":
            each[name] = [
                float(any(_matches(text, reference, pattern, task.calls_tools) for reference in choices))
                for text, choices, task in zip(texts, references, tasks, strict=True)
            ]
        else:
            tallies[name] = overlap(name, texts, references, units)
            continue
        tallies[name] = estimate(
            [(value, 1) for value in each[name]], units, limits=SHARE if metric == "exact_match" else ANY
        )
    cut = [was_cut_off(model, *pair, limit) for pair in zip(prompts, replies, strict=True)]
    predictions = [
        Prediction(task.prompt, written[i], task.references, cut[i], {n: each[n][i] for n in each})
        for i, task in enumerate(tasks)
    ]
    return tallies, predictions


def _room(chat: ChatFormat, tasks: list[_Task], references: list[list[str]], pattern: re.Pattern[str] | None) -> int:
    """Enough new tokens for any right answer, and no more, since an untuned model may use them all."""
    encoded = chat.tokenizer([text for task in tasks for text in task.references], add_special_tokens=False)
    room = max(map(len, encoded["input_ids"])) * 3 // 2 + 8
    if pattern and all(extracted(text, pattern) in (None, text) for choices in references for text in choices):
        return max(room, _WORKING_TOKENS)
    return room


def _matches(text: str, reference: str, pattern: re.Pattern[str] | None, calls_tools: bool) -> bool:
    if calls_tools and (calls := written_calls(reference)):
        return written_calls(text) == calls
    if pattern is None:
        return text == reference
    answer = extracted(reference, pattern)
    return extracted(text, pattern) == answer if answer is not None else reference in (text, extracted(text, pattern))


def _checked(name: str, value: Any) -> float:
    try:
        if math.isfinite(value):
            return float(value)
    except TypeError:
        pass
    raise LoraFfnError(f'The metric "{name}" returned {value!r}. It must return a finite number.')
