"""Score one model on one corpus."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

import torch
from torch import nn

from lora_ffn.config.engine import EngineOptions
from lora_ffn.config.inference import ScoreOptions
from lora_ffn.data.chat.format import ChatFormat
from lora_ffn.data.conversation import last_text
from lora_ffn.data.corpus import Corpus
from lora_ffn.engine.base import Engine
from lora_ffn.engine.select import open_engine
from lora_ffn.errors import LoraFfnError
from lora_ffn.evaluation.choose import Metric, check_metrics, generates, requested_metrics
from lora_ffn.evaluation.metrics import Estimate, estimate
from lora_ffn.evaluation.preferences import Rewards, score_preferences
from lora_ffn.evaluation.replies import score_replies
from lora_ffn.evaluation.scores import Prediction, RowLoss, Scores
from lora_ffn.evaluation.tasks import Task, find_tasks, find_units
from lora_ffn.generation.answers import answer_pattern, answer_reader, extracted
from lora_ffn.generation.decode import Progress, complete, reply_text, unreported, was_cut_off

_LOSS_ROWS = 256  # held in memory at once
_WORKING_TOKENS = 512  # room for the working in front of a bare answer that --extract finds

Losses = dict[int, tuple[float, int]]
"""By row, the summed loss and the number of learned tokens."""
OpenEngine = Callable[[int], Engine]
"""Takes the tokens of the longest row."""


def lazy_engine(model: nn.Module, options: EngineOptions | None = None) -> OpenEngine:
    """The probe costs as much as a dozen short rows, so it runs only if a loss is needed, and once for run and base."""
    return cache(lambda longest: open_engine(model, options, longest=longest, training=False))


def drawn_rows(corpus: Corpus, options: ScoreOptions) -> list[int]:
    rows = list(range(len(corpus)))
    return sorted(random.Random(options.seed).sample(rows, min(len(rows), options.limit))) if options.limit else rows


def score(
    model: nn.Module,
    chat: ChatFormat,
    corpus: Corpus,
    metrics: Sequence[Metric] | dict[str, Metric] = ("loss",),
    *,
    options: ScoreOptions | None = None,
    engine: Engine | OpenEngine | None = None,
    progress: Progress = unreported,
    rewards: Rewards | None = None,
    row_losses: bool = False,
) -> Scores:
    """`metrics` are a caller's, or what `requested_metrics` made of them. Replies are generated greedily.

    Of preference rows, the chosen or good replies are the references and give the loss. Each row's own loss takes
    another pass there, which is made only for `row_losses`.
    """
    options = options or ScoreOptions()
    named = metrics if isinstance(metrics, dict) else requested_metrics(metrics, options.extract)
    drawn = corpus.select(rows := drawn_rows(corpus, options))
    scores, tasks = Scores(len(rows), {}, []), []
    if on_replies := {name: metric for name, metric in named.items() if generates([name])}:
        check_metrics(on_replies, drawn)
        tasks, final_text = find_tasks(chat, corpus, rows), answer_reader(chat.template)
        limit = reply_room(chat, tasks, options)
        replies = _replies(model, chat, tasks, limit, options.batch_size, progress)
        scores = score_replies(tasks, replies, on_replies, final_text, options.extract)

    tallies: dict[str, Estimate] = {}
    losses: Losses = {}
    if len(on_replies) < len(named):
        if not isinstance(engine, Engine):
            engine = (engine or lazy_engine(model))(drawn.longest)
        units = find_units([corpus.conversation(row) for row in rows])
        if corpus.kind in ("pairs", "labelled"):
            tallies = score_preferences(engine, drawn, units, rewards, progress)
            losses = _losses(engine, corpus, [row for row in rows if row_losses and corpus.good[row]], progress)
        else:
            losses = _losses(engine, corpus, rows, progress)
            tallies = {"loss": estimate(list(losses.values()), units, limits=(0, math.inf))}
            for source, own in drawn.by_source().items():
                counts = [losses[rows[i]] for i in own]
                tallies[f"loss/{source}"] = estimate(counts, [units[i] for i in own], limits=(0, math.inf))
    if not all(math.isfinite(tally.value) for tally in tallies.values()):
        raise LoraFfnError("The loss is not finite. If the model runs in float16, pass --dtype float32 or bfloat16.")
    tallies = scores.tallies | tallies
    return replace(
        scores,
        rows=len(rows),
        tallies=({"loss": tallies["loss"]} if next(iter(named)) == "loss" else {}) | tallies,
        predictions=[_with_loss(*pair, losses) for pair in zip(scores.predictions, tasks, strict=True)],
        losses=[_row_loss(chat, corpus, row, loss / count) for row, (loss, count) in losses.items()],
    )


def _losses(engine: Engine, corpus: Corpus, rows: list[int], progress: Progress) -> Losses:
    losses: Losses = {}
    for start in range(0, len(rows), _LOSS_ROWS):
        progress(f"loss of {start:,} of {len(rows):,} rows")
        part = [
            (row, example)
            for row in rows[start : start + _LOSS_ROWS]
            for example in corpus[row][: 1 if corpus.kind == "pairs" else None]
        ]
        sums = torch.stack([-own.sum() for own in engine.logprobs([example for _, example in part])]).tolist()
        for loss, (row, example) in zip(sums, part, strict=True):
            earlier, count = losses.get(row, (0, 0))
            losses[row] = earlier + loss, count + example.label_count
    return losses


def _with_loss(prediction: Prediction, task: Task, losses: Losses) -> Prediction:
    if not losses:
        return prediction
    loss, count = map(sum, zip(*(losses[row] for row in task.rows), strict=True))
    return replace(prediction, scores={"loss": loss / count, **prediction.scores})


def _row_loss(chat: ChatFormat, corpus: Corpus, row: int, loss: float) -> RowLoss:
    own = corpus.conversation(row)
    text = reply_text(chat.tokenizer, own.example.input_ids) if own.example else own.text or own.answer
    return RowLoss(last_text(own.prompt), text, loss)


def _replies(
    model: nn.Module, chat: ChatFormat, tasks: list[Task], limit: int, batch_size: int | None, progress: Progress
) -> list[tuple[str, bool]]:
    prompts = [task.prompt_ids for task in tasks]
    replies = complete(model, prompts, chat.stop_ids, max_new_tokens=limit, batch_size=batch_size, progress=progress)
    return [
        (reply_text(chat.tokenizer, reply), was_cut_off(model, prompt, reply, limit))
        for prompt, reply in zip(prompts, replies, strict=True)
    ]


def reply_room(chat: ChatFormat, tasks: list[Task], options: ScoreOptions) -> int:
    """Enough new tokens for any right answer, and no more, since an untuned model may use them all."""
    if options.max_new_tokens:
        return options.max_new_tokens
    references = [text for task in tasks for text in task.references]
    room = max(map(len, chat.tokenizer(references, add_special_tokens=False)["input_ids"])) * 3 // 2 + 8
    if pattern := answer_pattern(options.extract):
        answers = map(answer_reader(chat.template), references)
        if all(extracted(text, pattern) in (None, text) for text in answers):
            return max(room, _WORKING_TOKENS)
    return room
