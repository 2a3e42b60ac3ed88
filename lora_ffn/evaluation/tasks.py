"""From rows to the distinct prompts that a model must answer, each with its references."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from lora_ffn.data.chat.format import ChatFormat, Question
from lora_ffn.data.conversation import Conversation, Message, Tools, last_text
from lora_ffn.data.corpus import Corpus
from lora_ffn.data.example import IGNORE
from lora_ffn.errors import LoraFfnError
from lora_ffn.generation.decode import reply_text


@dataclass(frozen=True)
class Task:
    """A distinct prompt, with the replies of every row that has it."""

    history: list[Message]
    tools: Tools
    prompt_ids: tuple[int, ...]
    unit: int
    references: list[str]
    calls_tools: bool
    rows: list[int]
    """The drawn rows that ask it."""

    @property
    def prompt(self) -> str:
        return last_text(self.history)


def find_units(conversations: Sequence[Conversation]) -> list[int]:
    """Per row, a number that is the same for rows that count as one draw in a confidence interval."""
    numbers: dict[str, int] = {}
    return [numbers.setdefault(_asked(conversation), len(numbers)) for conversation in conversations]


def _asked(conversation: Conversation) -> str:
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


def find_tasks(chat: ChatFormat, corpus: Corpus, rows: Sequence[int]) -> list[Task]:
    """Of these rows of the corpus. Those labelled bad give no reference."""
    conversations = [corpus.conversation(row) for row in rows]
    check_replies(conversations)
    asked: dict[tuple[int, ...], list[tuple[int, int]]] = {}
    replies: dict[tuple[int, ...], list[tuple[Question, Conversation]]] = {}
    for row, conversation, unit in zip(rows, conversations, find_units(conversations), strict=True):
        for question in chat.questions(conversation) if corpus.good[row] else ():
            key = tuple(question.prompt_ids)
            asked.setdefault(key, []).append((row, unit))
            replies.setdefault(key, []).append((question, conversation))
    # A prompt keeps all its references, also those in rows that were not drawn.
    openings, drawn = set(map(_opening, conversations)), set(rows)
    for conversation in (corpus.conversation(r) for r in range(len(corpus)) if corpus.good[r] and r not in drawn):
        if conversation.text is None and _opening(conversation) in openings:
            for question in chat.questions(conversation):
                replies.get(tuple(question.prompt_ids), []).append((question, conversation))
    return [
        Task(
            history=own[0][0].history,
            tools=own[0][1].tools,
            prompt_ids=key,
            unit=asked[key][0][1],
            references=list(dict.fromkeys(_reference(chat, *reply) for reply in own)),
            calls_tools=any(question.reply.get("tool_calls") for question, _ in own),
            rows=[row for row, _ in asked[key]],
        )
        for key, own in replies.items()
    ]


def _reference(chat: ChatFormat, question: Question, conversation: Conversation) -> str:
    """The reply as the model should write it. Only the template knows how calls and reasoning are spelt."""
    reply = question.reply
    if not any(reply.get(part) for part in ("tool_calls", "reasoning_content")):
        return reply["content"]
    example = chat.encode(Conversation(messages=[*question.history, reply], tools=conversation.tools))[-1]
    ids = [token for token in example.labels[len(question.prompt_ids) :] if token != IGNORE]
    return reply_text(chat.tokenizer, list(takewhile(lambda token: token not in chat.stop_ids, ids)))
