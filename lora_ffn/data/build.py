"""Stream rows through the template and the tokenizer into a corpus folder, and account for each one."""

import json
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from itertools import chain, pairwise
from pathlib import Path

from lora_ffn.config.data import FormatOptions, RowKind
from lora_ffn.data.chat.format import ChatFormat, Draft, Parts, TooLong
from lora_ffn.data.chat.tokens import BREAK
from lora_ffn.data.conversation import Conversation
from lora_ffn.data.corpus import SUMMARY, CorpusWriter
from lora_ffn.data.read.sources import Source
from lora_ffn.data.rows.kinds import READERS
from lora_ffn.data.rows.preferences import EQUAL_SIDES
from lora_ffn.data.rows.shapes import Reader, to_conversations
from lora_ffn.data.values import InvalidRow, LeftOut
from lora_ffn.errors import LoraFfnError
from lora_ffn.terminal import printable

BATCH_CHARACTERS = 500_000
DOCUMENT_TOKENS = 8192  # a whole context of 128k would not fit in memory, and a split loses nothing
INVALID, TOO_LONG = "invalid", "too long"
NOTES = {
    "special": "with a special token's spelling in the text, which is trained as ordinary text",
    "returns": "with Windows line breaks (CR) inside the text, which are trained as they are",
    "trailing": "with messages after the last learned reply, which teach nothing",
    "altered": "with a reply that the chat template trims or changes (white space at its ends, for example), "
    "which is learned as the template writes it",
}

_Batch = list[tuple[int, str, Conversation, list[Draft]]]  # each row with its source's index and its place


def count_rows(count: int) -> str:
    return f"{count:,} row{'s' * (count != 1)}"


@dataclass(frozen=True)
class Summary:
    """What became of the rows."""

    left_out: dict[str, int]
    unused_columns: list[str]
    notices: list[str]
    system: str | None
    """The system prompt that every chat has in its own row."""
    source_rows: list[int]
    """How many rows each source gave."""


@dataclass
class RowIssues:
    """How often each thing happened, and where first."""

    counts: Counter[str] = field(default_factory=Counter)
    first: dict[str, str] = field(default_factory=dict)
    unused: set[str] = field(default_factory=set)
    """Columns, and keys inside them, that nothing was taken from."""

    def add(self, what: str, where: str) -> None:
        self.counts[what] += 1
        if what not in self.first:
            self.first[what] = printable(where)

    @contextmanager
    def row(self, place: str) -> Iterator[None]:
        """Count the row, and carry on, if the block finds that it cannot be used."""
        try:
            yield
        except InvalidRow as error:
            self.add(INVALID, f"{place}: {error}")
        except TooLong as error:
            self.add(TOO_LONG, f"{place}: {error}")
        except LeftOut as reason:
            self.add(str(reason), f"{place}.")

    def read(self, sources: list[Source], options: FormatOptions, read: Reader) -> Iterator[tuple[str, Conversation]]:
        """The usable conversations with their places. The others are counted."""
        for place, fields in (row for source in sources for row in source.rows()):
            with self.row(place):
                for found in to_conversations(fields, options, read):
                    if isinstance(found, LeftOut):
                        self.add(str(found), f"{place}.")
                    else:
                        self.unused.update(found.unused)
                        yield place, found

    def check(self, sources: list[Source], *, usable: bool, skip_invalid: bool) -> None:
        """Once all rows are read, refuse data that has invalid rows or no usable one."""
        if (count := self.counts[INVALID]) and not skip_invalid:
            others = f"{count_rows(count - 1)} more {'is' if count == 2 else 'are'} invalid. " if count > 1 else ""
            raise LoraFfnError(f"{self.first[INVALID]} {others}Pass --skip-invalid to drop such rows.")
        if not usable:
            names = ", ".join(source.name for source in sources[:3])
            raise LoraFfnError(f"There is no usable row in {names}. {' '.join(self.notices()) or 'It is empty.'}")

    def notices(self) -> list[str]:
        notices = [
            f"{count_rows(count)} {NOTES.get(what) or f'left out as {what}'}. The first: {self.first[what]}"
            for what, count in self.counts.items()
        ]
        return notices + [f"Unused columns: {quoted(sorted(self.unused))}."] * bool(self.unused)


def quoted(names: list[str]) -> str:
    return ", ".join(f'"{printable(name)}"' for name in names)


def build_corpus(
    folder: Path, sources: list[Source], chat: ChatFormat, kind: RowKind, *, limit: int | None, skip_invalid: bool
) -> None:
    """Write the corpus and its `Summary`."""
    issues = RowIssues()
    systems: set[str | None] = set()
    source_rows = [0] * len(sources)
    with CorpusWriter(folder) as writer:
        for batch, encoded in _tokenized(_batches(sources, chat, kind, issues, limit), chat):
            for (source, place, conversation, _), examples in zip(batch, encoded, strict=True):
                with issues.row(place):
                    before = writer.rows
                    _add(writer, conversation, examples, chat, limit)
                    source_rows[source] += writer.rows - before
                    if conversation.messages and len(systems) < 2:
                        first = conversation.messages[0]
                        systems.add(first["content"] if first["role"] == "system" else None)
    issues.check(sources, usable=bool(writer.rows), skip_invalid=skip_invalid)
    left_out = {reason: count for reason, count in issues.counts.items() if reason not in NOTES}
    system = systems.pop() if len(systems) == 1 else None
    summary = Summary(left_out, sorted(issues.unused), issues.notices(), system, source_rows)
    (folder / SUMMARY).write_text(json.dumps(asdict(summary)))


def _batches(
    sources: list[Source], chat: ChatFormat, kind: RowKind, issues: RowIssues, limit: int | None
) -> Iterator[_Batch]:
    batch: _Batch = []
    size = 0
    rows = ((i, *row) for i, source in enumerate(sources) for row in issues.read([source], chat.options, READERS[kind]))
    for source, place, conversation in rows:
        with issues.row(place):
            drafts, notes = _drafts(conversation, chat, kind, limit)
            text = "".join(map("".join, drafts))
            for note in dict.fromkeys(["special"] * (BREAK in text) + ["returns"] * ("\r" in text) + notes):
                issues.add(note, place)
            batch.append((source, place, conversation, drafts))
            size += len(conversation.example.input_ids if conversation.example else text)
        if size >= BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    yield batch


def _drafts(row: Conversation, chat: ChatFormat, kind: RowKind, limit: int | None) -> tuple[list[Draft], list[str]]:
    """The row's examples as text, and the `NOTES` on its replies."""
    if kind == "prompts":
        return [[chat.prompt_text(row.prompt, row.tools)]], []
    drafts, notes = [], []
    for side in filter(None, (row, row.rejected)):
        own = chat.draft(side, limit)
        if kind != "replies" and len(own) > 1:
            raise InvalidRow("the chat template rewrites earlier turns, so only one reply can be judged. Keep one.")
        notes += ["trailing"] * bool(side.messages and side.learned_turns[-1] < len(side.messages) - 1)
        notes += ["altered"] * chat.alters_replies(side, own)
        drafts += own
    return drafts, notes


def _tokenized(batches: Iterator[_Batch], chat: ChatFormat) -> Iterator[tuple[_Batch, list[list[Parts]]]]:
    """The tokenizer works on one batch, outside the interpreter lock, while the next is rendered."""
    with ThreadPoolExecutor(1) as pool:
        started = ((batch, pool.submit(chat.tokenize, [row[2:] for row in batch])) for batch in batches)
        for (batch, encoded), _ in pairwise(chain(started, [([], Future())])):
            yield batch, encoded.result()


def _add(writer: CorpusWriter, row: Conversation, examples: list[Parts], chat: ChatFormat, limit: int | None) -> None:
    for parts in examples:
        for i, part in enumerate(parts):
            chat.vocabulary.check(chat.tokenizer, part, written=bool(i % 2))
    length = max(sum(map(len, parts)) + (len(parts) == 1) for parts in examples)  # a prompt needs room for a reply
    if row.text is not None:
        size = chat.options.max_length or min(limit or DOCUMENT_TOKENS, DOCUMENT_TOKENS)
        _add_document(writer, row, examples[0], size, chat)
    elif limit and length > limit:
        raise TooLong(length, limit)
    elif row.rejected and examples[0] == examples[1]:  # the template trimmed what told them apart
        raise LeftOut(EQUAL_SIDES)
    else:
        writer.add(row, examples)


def _add_document(writer: CorpusWriter, document: Conversation, parts: Parts, size: int, chat: ChatFormat) -> None:
    """Each piece starts with the last token of the one before, as context, so every token is learned once."""
    ids = parts[0] + parts[1]
    for start in range(0, len(ids) - 1, size - 1):
        piece = ids[start : start + size]
        text = document if len(ids) <= size else Conversation(text=chat.tokenizer.decode(piece))
        writer.add(text, [[piece[:1], piece[1:]]])
