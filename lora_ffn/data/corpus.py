"""Tokenized rows on disk, memory-mapped, and views of some of them."""

import hashlib
import json
from array import array
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from lora_ffn.config.data import RowKind
from lora_ffn.data.conversation import Conversation, short_hash
from lora_ffn.data.example import IGNORE, Example

# A folder holds one flat array a name. `learned` is aligned with `ids`; `bounds` holds each example's start and end.
FILES: dict[str, Any] = {
    "ids": np.uint32,
    "learned": np.bool_,
    "bounds": np.dtype([("start", np.int64), ("end", np.int64)]),
    "conversations": np.uint8,
    "rows": np.dtype(
        [
            (name, np.int64)
            for name in ("first", "examples", "tokens", "labels", "longest", "offset", "size", "prompt", "content")
        ]
    ),
}
SUMMARY = "summary.json"


class CorpusWriter(ExitStack):
    """Appends rows to a folder, holding none of them in memory."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._files = {name: self.enter_context((folder / name).open("wb")) for name in FILES}
        self._tokens = self._examples = self._bytes = self.rows = 0

    def add(self, conversation: Conversation, examples: list[list[list[int]]]) -> None:
        """Each example is runs of ids: context and learned in turn."""
        ids, learned, bounds, longest = array("I"), bytearray(), array("q"), 0
        for parts in examples:
            start = len(ids)
            for i, part in enumerate(parts):
                ids.fromlist(part)
                learned += (b"\1" if i % 2 else b"\0") * len(part)
            bounds.extend((self._tokens + start, self._tokens + len(ids)))
            longest = max(longest, len(ids) - start)
        record = json.dumps(
            [conversation.messages, conversation.tools, conversation.text, conversation.columns]
        ).encode()
        columns = json.dumps(conversation.columns, sort_keys=True).encode() if conversation.columns else b""
        sizes = (self._examples, len(examples), len(ids), learned.count(1), longest, self._bytes, len(record))
        key = _given_prompt_key(conversation.example) if conversation.example else conversation.prompt_key
        row = array("q", (*sizes, key, short_hash(ids.tobytes() + learned + columns)))
        buffers: list[Any] = [ids, learned, bounds, record, row]
        for file, data in zip(self._files.values(), buffers, strict=True):
            file.write(data)
        self._tokens += len(ids)
        self._examples += len(examples)
        self._bytes += len(record)
        self.rows += 1


def _given_prompt_key(example: Example) -> int:
    """Of the ids before the first label. A row that is learned whole is its own prompt, as plain text is."""
    start = next(i for i, label in enumerate(example.labels) if label != IGNORE)
    return short_hash(array("I", example.input_ids[: start if start > 1 else None]).tobytes())


class Corpus:
    """Rows of examples. A row has one example, or several where the template rewrites earlier turns.

    A pair has the chosen example and then the rejected one. A prompt has one example, with no labels.
    """

    def __init__(
        self, arrays: dict[str, np.ndarray], indices: np.ndarray, owner: object, kind: RowKind, ends: Sequence[int] = ()
    ) -> None:
        """`ends` say where each source's rows end, if sources are told apart."""
        self._arrays, self._owner, self.kind, self._ends = arrays, owner, kind, ends
        self.indices = indices
        """Each row's position among all the rows that were prepared."""

    @classmethod
    def open(cls, folder: Path, owner: object = None, kind: RowKind = "replies", ends: Sequence[int] = ()) -> Self:
        """`owner` is kept alive with the corpus and its views."""
        arrays = {name: np.asarray(np.memmap(folder / name, dtype, mode="r")) for name, dtype in FILES.items()}
        return cls(arrays, np.arange(len(arrays["rows"])), owner, kind, ends)

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> list[Example]:
        row = self._arrays["rows"][self.indices[index]]
        examples = []
        for start, end in self._arrays["bounds"][row["first"] : row["first"] + row["examples"]].tolist():
            ids = self._arrays["ids"][start:end].astype(np.int64)
            examples.append(Example(ids.tolist(), np.where(self._arrays["learned"][start:end], ids, IGNORE).tolist()))
        return examples

    def __iter__(self) -> Iterator[list[Example]]:
        return (self[index] for index in range(len(self)))

    def conversation(self, index: int) -> Conversation:
        """Of a pair, the chosen side alone."""
        row = self._arrays["rows"][self.indices[index]]
        record = self._arrays["conversations"][row["offset"] : row["offset"] + row["size"]]
        messages, tools, text, columns = json.loads(record.tobytes())
        example = None if messages or text is not None else self[index][0]
        return Conversation(messages, tools, text, example, columns=columns)

    def _column(self, name: str) -> np.ndarray:
        return self._arrays["rows"][name][self.indices]

    @cached_property
    def tokens(self) -> np.ndarray:
        """Per row, the lengths of its examples added up."""
        return self._column("tokens")

    @cached_property
    def label_counts(self) -> np.ndarray:
        """Per row, the number of learned tokens."""
        return self._column("labels")

    @cached_property
    def groups(self) -> np.ndarray:
        """Per row, a number that is the same for rows with the same prompt."""
        return self._column("prompt")

    @cached_property
    def good(self) -> list[bool]:
        """Per row, whether its first example is one to imitate, as all are but those labelled bad."""
        return [self.kind != "labelled" or self.conversation(row).columns["good"] for row in range(len(self))]

    def without_bad(self) -> "Corpus":
        return self.select(np.flatnonzero(self.good))

    @cached_property
    def longest(self) -> int:
        return int(self._column("longest").max(initial=0))

    @property
    def duplicates(self) -> int:
        """The number of rows with the same ids and labels as an earlier one."""
        return len(self) - len(np.unique(self._column("content")))

    @property
    def fingerprint(self) -> str:
        """Of the rows' ids, labels and columns, in order."""
        return hashlib.sha256(self._column("content").tobytes()).hexdigest()

    def overlap(self, other: "Corpus") -> int:
        """The number of these rows whose prompt is also in `other`."""
        return int(np.isin(self.groups, other.groups).sum())

    def select(self, indices: Sequence[int] | np.ndarray) -> "Corpus":
        chosen = self.indices[np.asarray(indices, dtype=np.int64)]
        return Corpus(self._arrays, chosen, self._owner, self.kind, self._ends)

    def by_source(self) -> dict[int, np.ndarray]:
        """The rows of each source that has any, by its number from 1. Empty unless sources are told apart."""
        numbers = np.searchsorted(self._ends, self.indices, side="right") + 1
        return {int(number): np.flatnonzero(numbers == number) for number in np.unique(numbers) if self._ends}

    def split(self, fraction: float, seed: int, max_rows: int | None = None) -> tuple["Corpus", "Corpus"]:
        """The rest, and about `fraction` of the rows drawn at random, with no prompt on both sides.

        Both keep their order. Nothing is drawn if the share is under half a row or all rows have one prompt.
        """
        wanted = min(int(len(self) * fraction + 0.5), max_rows or len(self))
        _, group, sizes = np.unique(self.groups, return_inverse=True, return_counts=True)
        drawn = np.zeros(len(self), dtype=bool)
        if wanted and len(sizes) > 1:
            order = np.random.default_rng(seed).permutation(len(sizes))
            order = order[sizes[order] <= max(wanted, int(sizes.min()))]  # one common prompt must not be the whole draw
            count = min(int(np.searchsorted(sizes[order].cumsum(), wanted)) + 1, len(sizes) - 1)
            drawn = np.isin(group, order[:count])
        return self.select(np.flatnonzero(~drawn)), self.select(np.flatnonzero(drawn))
