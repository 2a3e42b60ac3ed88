"""A few held-out prompts, answered before and after training."""

from dataclasses import dataclass
from typing import Any

from lora_ffn.data.chat import ChatFormat, Question
from lora_ffn.data.corpus import Corpus
from lora_ffn.inference.decode import complete
from lora_ffn.training.job import Job
from lora_ffn.training.loop import Tensors, Trainer


@dataclass(frozen=True)
class Sample:
    prompt: str
    expected: str
    before: str
    after: str


def sample_questions(chat: ChatFormat, corpus: Corpus, count: int) -> list[Question]:
    """The first question of `count` rows, spread out because neighbours often share a label or a prompt."""
    rows = range(0, len(corpus), max(1, len(corpus) // max(1, count)))[:count]
    return [question for row in rows for question in chat.questions(corpus.conversation(row))[:1]]


def sample_answers(job: Job, trainer: Trainer, initial: Tensors) -> list[Sample]:
    """Greedy answers with the `initial` adapter and with the trainer's present one.

    None for plain text, which has no prompts, or for a sharded model, which one process cannot run alone.
    """
    config, held_out, chat = job.config, job.data.held_out, job.chat
    questions = sample_questions(chat, held_out, config.samples) if held_out and not config.shard else []
    if not questions:
        return []

    def answers(adapter: Tensors) -> list[str]:
        trainer.load_adapter(adapter)
        prompts = [question.prompt_ids for question in questions]
        replies = complete(trainer.model, prompts, chat.stop_ids, max_new_tokens=config.sample_tokens)
        return [chat.tokenizer.decode(ids) + ("…" if len(ids) == config.sample_tokens else "") for ids in replies]

    trained = trainer.adapter()
    return [
        Sample(_text(question.history[-1]) if question.history else "", _text(question.reply), before, after)
        for question, before, after in zip(questions, answers(initial), answers(trained), strict=True)
    ]


def _text(message: dict[str, Any]) -> str:
    return str(message.get("content") or message.get("tool_calls") or "")
