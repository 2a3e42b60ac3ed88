"""The token ids that a model has weights for."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lora_ffn.data.values import InvalidRow
from lora_ffn.terminal import printable


@dataclass(frozen=True)
class Vocabulary:
    """The rows of a model's embedding and of its head. By default, any id that a corpus can store."""

    embedding: int = 2**32
    head: int = 2**32

    def holding(self, tokens: Sequence[int]) -> "Vocabulary":
        """After the model has grown to have rows for these."""
        size = max(tokens, default=-1) + 1
        return Vocabulary(size, size) if size > self.embedding else self

    def check(self, tokenizer: Any, ids: Sequence[int], *, written: bool = False, subject: str = "it holds") -> None:
        """Refuse a token that the model cannot read or, if it is to be `written`, cannot produce."""
        size = min(self.embedding, self.head) if written else self.embedding
        if not ids or (token := max(ids)) < size:
            return
        spelling = tokenizer.convert_ids_to_tokens(token) if token < 2**32 else None
        name = f'the token "{printable(spelling)}" (id {token})' if spelling else f"the token id {token}"
        lacks = "embedding" if token >= self.embedding else "row in its head"
        raise InvalidRow(
            f"{subject} {name}, for which the model has no {lacks}: its ids end at {size - 1}. "
            "Use the tokenizer and the chat template that belong to the model, or name the token in --train-tokens."
        )
