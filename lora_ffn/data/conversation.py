"""What every shape of row is turned into."""

import hashlib
from dataclasses import dataclass, field, replace
from typing import Any

from lora_ffn.data.example import Example

Message = dict[str, Any]
Tools = list[dict[str, Any]] | None


@dataclass(frozen=True)
class Conversation:
    """Messages in OpenAI's form with the tools on offer, or a plain `text`.

    A message's `content` is always a string, and the `arguments` of its tool calls are always an object.
    """

    messages: list[Message] = field(default_factory=list)
    tools: Tools = None
    text: str | None = None
    example: Example | None = None
    """A pre-tokenized row, which has neither messages nor text."""
    unused: tuple[str, ...] = field(default=(), compare=False)
    """The row's filled columns, and keys inside them, that nothing was taken from."""
    rejected: "Conversation | None" = None
    """The worse side of a pair, whose better side this is."""
    columns: dict[str, Any] = field(default_factory=dict)
    """What an objective reads beside the tokens, as JSON: a labelled reply's "good", or all of a prompt's columns."""

    @property
    def prompt(self) -> list[Message]:
        """The messages without the replies that end them."""
        return self.messages[: max((i + 1 for i, m in enumerate(self.messages) if m["role"] != "assistant"), default=0)]

    @property
    def answer(self) -> str:
        """The text of the reply that follows the `prompt`, if there is one."""
        return last_text(self.messages[len(self.prompt) :])

    def judged_from(self, start: int) -> "Conversation":
        """With the replies before this position as context."""
        context = [m | {"weight": 0} if m["role"] == "assistant" else m for m in self.messages[:start]]
        return replace(self, messages=context + self.messages[start:])

    @property
    def learned_turns(self) -> list[int]:
        """The positions of the replies that carry the loss."""
        return [i for i, m in enumerate(self.messages) if m["role"] == "assistant" and m.get("weight", 1)]

    @property
    def prompt_key(self) -> int:
        """Equal for rows that open with the same question, whatever its case, spacing and system prompt."""
        asked = next((i for i, m in enumerate(self.messages) if m["role"] == "user"), 0)  # after any greeting
        opening = self.messages[: next((i for i in self.learned_turns if i > asked), None)]
        prompt = self.text or " ".join(m["content"] for m in opening if m["role"] != "system")
        return short_hash(" ".join(prompt.casefold().split()).encode())


def short_hash(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little", signed=True)


def with_system(messages: list[Message], system: str | None) -> list[Message]:
    """The messages, led by `system` unless they have a system prompt of their own."""
    if not system or (messages and messages[0]["role"] == "system"):
        return messages
    return [{"role": "system", "content": system}, *messages]


def last_text(messages: list[Message]) -> str:
    return (messages[-1].get("content") or "") if messages else ""
