"""Greedy answers to a few held-out prompts, for a run's summary and a study's report."""

from dataclasses import dataclass

from torch import nn

from lora_ffn.data.chat.format import ChatFormat, Question
from lora_ffn.data.conversation import last_text
from lora_ffn.data.corpus import Corpus
from lora_ffn.generation.decode import complete, reply_text, was_cut_off

FEWEST_TOKENS = 256
FEWEST_UNTRAINED_TOKENS = 64  # a base may ramble, and 256 tokens of that take a tenth of a short run


@dataclass(frozen=True)
class Answer:
    prompt: str
    expected: str
    reply: str


def sample_answers(
    model: nn.Module, chat: ChatFormat, corpus: Corpus, count: int, tokens: int | None, fewest: int = FEWEST_TOKENS
) -> list[Answer]:
    """To the first question of `count` rows, spread out because neighbours often share a label or a prompt.

    Without `tokens`, a reply may be twice as long as the longest expected one, or `fewest` if that is more.
    """
    rows = range(0, len(corpus), max(1, len(corpus) // max(1, count)))[:count]
    questions = [question for row in rows for question in _questions(chat, corpus, row)[:1]]
    expected = [last_text([question.reply]) or str(question.reply.get("tool_calls", "")) for question in questions]
    if tokens is None:
        written = (text + (q.reply.get("reasoning_content") or "") for text, q in zip(expected, questions, strict=True))
        tokens = max([fewest, *(2 * len(chat.tokenizer.encode(text)) for text in written)])
    replies = complete(model, [question.prompt_ids for question in questions], chat.stop_ids, max_new_tokens=tokens)
    return [
        Answer(
            last_text(question.history),
            text,
            reply_text(chat.tokenizer, ids) + "…" * was_cut_off(model, question.prompt_ids, ids, tokens),
        )
        for question, text, ids in zip(questions, expected, replies, strict=True)
    ]


def _questions(chat: ChatFormat, corpus: Corpus, index: int) -> list[Question]:
    row = corpus.conversation(index)
    if corpus.kind == "prompts":
        return [Question(corpus[index][0].input_ids, row.prompt, {"content": row.answer})]
    return chat.questions(row)
