"""Text to token ids, many texts at once.

A tokenizer never merges across a special token. So a text is cut in front of each one, and each distinct piece is
tokenized once a batch: a system prompt that every row repeats costs nothing after the first row.
"""

import re
from collections.abc import Iterable
from functools import cached_property
from itertools import takewhile
from operator import eq
from typing import Any

from lora_ffn.errors import LoraFfnError

# Unicode noncharacters. Inside a special token's spelling they keep it from matching; the normalizer then deletes them.
BREAK = "\ufdd0\ufdd1"
# Data spells these out on purpose, to mean the token.
MARKUP = re.compile(r"think|tool_call|tool_response", re.IGNORECASE)
# Characters of earlier text that a part is tokenized after, where no special token cuts that text short.
LONGEST_LEAD = 2_000


def _any_of(spellings: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(spellings, key=lambda spelling: (-len(spelling), spelling)))) or "(?!)"


def shared_length(first: Iterable[Any], second: Iterable[Any]) -> int:
    """The length of the common prefix."""
    return sum(takewhile(bool, map(eq, first, second)))


class Encoder:
    def __init__(self, tokenizer: Any) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise LoraFfnError(
                f"The tokenizer of {tokenizer.name_or_path} ({type(tokenizer).__name__}) is not backed by the "
                "tokenizers library. Use a copy of the model that has a tokenizer.json."
            )
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder
        self.added_ids = {token.content: i for i, token in added.items() if token.content.strip()}
        self.added = re.compile(_any_of(self.added_ids))
        special = [token for token in added.values() if token.special]
        self._special = re.compile(_any_of(t.content for t in special if not MARKUP.search(t.content)))
        # These three flags make a token's match depend on the text before it.
        firm = _any_of(t.content for t in special if not (t.lstrip or t.normalized or t.single_word))
        self._cuts = re.compile(f"({firm})")

    @cached_property
    def definition(self) -> str:
        return self._tokenizer.backend_tokenizer.to_str()

    @cached_property
    def _backend(self) -> Any:
        from tokenizers import Tokenizer, normalizers

        backend = Tokenizer.from_str(self.definition)
        backend.no_truncation()
        backend.no_padding()
        own = [] if backend.normalizer is None else [backend.normalizer]
        backend.normalizer = normalizers.Sequence([normalizers.Replace(BREAK, ""), *own])
        return backend

    @cached_property
    def start_ids(self) -> list[int]:
        """The BOS token, if the tokenizer puts one in front of plain text."""
        bos = self._tokenizer.bos_token_id
        return [bos] if self._backend.encode("a").ids[0] == bos else []

    def escape(self, value: Any) -> Any:
        """`value` with any special token's spelling in its strings made ordinary text."""
        if isinstance(value, str):
            return self._special.sub(_broken, value)
        if isinstance(value, dict):
            return {key: self.escape(item) for key, item in value.items()}
        return [self.escape(item) for item in value] if isinstance(value, list) else value

    def encode(self, texts: list[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def encode_parts(self, texts: list[list[str]]) -> list[list[list[int]]]:
        """The ids of each part of each text.

        They are the ids of the whole text, except that no token spans two parts: at inference the prompt is tokenized
        before the reply exists.
        """
        plans = [self._plan(parts) for parts in texts]
        distinct = list({text: None for plan in plans for lead, pieces in plan for text in (lead, *pieces)})
        known = dict(zip(distinct, self.encode(distinct), strict=True))
        results: list[list[list[int]]] = []
        for plan in plans:
            results.append(parts := [])
            for lead, pieces in plan:
                before, ids = known[lead], known[pieces[0]]
                ids = ids[len(before) :] if ids[: len(before)] == before else self._apart(pieces[0][len(lead) :])
                for piece in pieces[1:]:
                    ids += known[piece]
                parts.append(ids)
        return results

    def _plan(self, parts: list[str]) -> list[tuple[str, list[str]]]:
        """Each part's pieces. The first begins with a lead: the text since the last cut, which earlier parts own."""
        plan, lead = [], ""
        for part in parts:
            cut = self._cuts.split(part)
            pieces = [lead + cut[0], *map(str.__add__, cut[1::2], cut[2::2])]
            plan.append((lead, pieces))
            lead = pieces[-1][-LONGEST_LEAD:] if lead and len(pieces) == 1 else pieces[-1]
        return plan

    def _apart(self, text: str) -> list[int]:
        """The ids of `text` in mid-string. On its own, SentencePiece would put a space in front of it."""
        for lead in ("\n", "0", "."):
            before, ids = self.encode([lead, lead + text])
            if ids[: len(before)] == before:
                return ids[len(before) :]
        return self.encode([text])[0]


def _broken(match: re.Match[str]) -> str:
    return match[0][:1] + BREAK + match[0][1:]
