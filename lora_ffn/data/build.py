"""Stream rows through the template and the tokenizer into a corpus folder, and account for each one."""

import json
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from lora_ffn.data.chat import ChatFormat, Draft, Parts
from lora_ffn.data.conversation import Conversation
from lora_ffn.data.corpus import CorpusWriter
from lora_ffn.data.shapes import to_conversations
from lora_ffn.data.sources import Source
from lora_ffn.data.tokens import BREAK
from lora_ffn.data.values import InvalidRow, printable
from lora_ffn.errors import LoraFfnError

BATCH_CHARACTERS = 500_000
DOCUMENT_TOKENS = 8192  # a whole context of 128k would not fit in memory, and a split loses nothing
INVALID, TOO_LONG = "invalid", "too long"
NOTES = {
    "special": "with a special token's spelling in the text, which is trained as ordinary text",
    "returns": "with Windows line breaks (CR) inside the text, which are trained as they are",
    "trailing": "with messages after the last learned reply, which teach nothing",
}

_Batch = list[tuple[str, Conversation, list[Draft]]]


def count_rows(count: int) -> str:
    return f"{count:,} row{'s' * (count != 1)}"


@dataclass
class Tally:
    """How often each thing happened, and where first."""

    counts: Counter[str] = field(default_factory=Counter)
    first: dict[str, str] = field(default_factory=dict)

    def add(self, what: str, where: str) -> None:
        self.counts[what] += 1
        if what not in self.first:
            self.first[what] = printable(where)

    def refuse_invalid(self) -> None:
        if count := self.counts[INVALID]:
            others = f"{count_rows(count - 1)} more {'is' if count == 2 else 'are'} invalid. " if count > 1 else ""
            raise LoraFfnError(f"{self.first[INVALID]} {others}Pass --skip-invalid to drop such rows.")

    def nothing_usable(self, sources: list[Source]) -> LoraFfnError:
        names = ", ".join(source.name for source in sources[:3])
        return LoraFfnError(" ".join([f"There is no usable row in {names}.", *(self.notices() or ["It is empty."])]))

    def notices(self) -> list[str]:
        return [
            f"{count_rows(count)} {NOTES.get(what) or f'left out as {what}'}. The first: {self.first[what]}"
            for what, count in self.counts.items()
        ]


def build_corpus(
    folder: Path, sources: list[Source], chat: ChatFormat, *, limit: int | None, skip_invalid: bool
) -> None:
    """Write the corpus, and a summary.json of `left_out` and `notices`."""
    tally = Tally()
    with CorpusWriter(folder) as writer:
        for batch, encoded in _tokenized(_batches(sources, chat, tally, skip_invalid), chat):
            for (place, conversation, _), examples in zip(batch, encoded, strict=True):
                length = max(sum(map(len, parts)) for parts in examples)
                if conversation.text is not None:
                    size = chat.options.max_length or min(limit or DOCUMENT_TOKENS, DOCUMENT_TOKENS)
                    _add_document(writer, conversation, examples[0], size, chat)
                elif limit and length > limit:
                    tally.add(
                        TOO_LONG, f"{place}: it has {length:,} tokens, and the limit is {limit:,} (--max-length)."
                    )
                else:
                    writer.add(conversation, examples)
    if not skip_invalid:
        tally.refuse_invalid()
    if not writer.rows:
        raise tally.nothing_usable(sources)
    left_out = {reason: count for reason, count in tally.counts.items() if reason not in NOTES}
    (folder / "summary.json").write_text(json.dumps({"left_out": left_out, "notices": tally.notices()}))


def _batches(sources: list[Source], chat: ChatFormat, tally: Tally, skip_invalid: bool) -> Iterator[_Batch]:
    batch: _Batch = []
    size = 0
    for source in sources:
        for place, fields in source.rows():
            try:
                drafted = [(one, chat.draft(one)) for one in to_conversations(fields, chat.options)]
            except InvalidRow as error:
                tally.add(INVALID, f"{place}: {error}")
                continue
            if tally.counts[INVALID] and not skip_invalid:
                continue  # the run will stop: only the count matters now
            for conversation, drafts in drafted:
                text = "".join(map("".join, drafts))
                if BREAK in text:
                    tally.add("special", place)
                if "\r" in text:
                    tally.add("returns", place)
                if conversation.messages and conversation.learned_turns[-1] < len(conversation.messages) - 1:
                    tally.add("trailing", place)
                batch.append((place, conversation, drafts))
                size += len(text)
            if size >= BATCH_CHARACTERS:
                yield batch
                batch, size = [], 0
    yield batch


def _tokenized(batches: Iterator[_Batch], chat: ChatFormat) -> Iterator[tuple[_Batch, list[list[Parts]]]]:
    """The tokenizer works on one batch, outside the interpreter lock, while the next is rendered."""
    with ThreadPoolExecutor(1) as pool:
        waiting = None
        for batch in batches:
            started = batch, pool.submit(chat.tokenize, [drafts for _, _, drafts in batch])
            if waiting:
                yield waiting[0], waiting[1].result()
            waiting = started
        if waiting:
            yield waiting[0], waiting[1].result()


def _add_document(writer: CorpusWriter, document: Conversation, parts: Parts, size: int, chat: ChatFormat) -> None:
    """Each piece starts with the last token of the one before, as context, so every token is learned once."""
    ids = parts[0] + parts[1]
    for start in range(0, len(ids) - 1, size - 1):
        piece = ids[start : start + size]
        text = document if len(ids) <= size else Conversation(text=chat.tokenizer.decode(piece))
        writer.add(text, [[piece[:1], piece[1:]]])
