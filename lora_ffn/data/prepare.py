"""From options to the corpora that training and evaluation read."""

import hashlib
import json
import logging
from collections.abc import Container, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from lora_ffn.config.data import DataOptions, FormatOptions, RowKind, SourceOptions
from lora_ffn.data.build import INVALID, RowIssues, Summary, build_corpus, count_rows
from lora_ffn.data.cache import cached_entry
from lora_ffn.data.chat.format import ChatFormat, resolve_system
from lora_ffn.data.chat.vocabulary import Vocabulary
from lora_ffn.data.conversation import Conversation
from lora_ffn.data.corpus import SUMMARY, Corpus
from lora_ffn.data.read.sources import Source, find_sources
from lora_ffn.data.rows.kinds import check_kind, detect_kind
from lora_ffn.data.rows.shapes import check_columns, read_reply
from lora_ffn.errors import LoraFfnError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PreparedData:
    train: Corpus
    held_out: Corpus | None
    all_rows: Corpus
    """Every usable row of the data in file order, those drawn for `held_out` included."""
    demo: bool
    """No data was given, so these are the rows of the demo task."""
    left_out: dict[str, int]
    """The number of rows left out for each reason."""
    unused_columns: list[str]
    """Filled columns, and keys inside them, that nothing was taken from."""
    notices: list[str]
    """What the user must be told. Nothing here has been logged."""
    fingerprint: str
    """Of the tokens and the split."""
    format: FormatOptions
    """Resolved, so that it can be stored and used anywhere with `tokenizer`. Includes a shared system prompt."""
    tokenizer: Any
    """A copy that carries the template trained with."""

    @property
    def kind(self) -> RowKind:
        return self.train.kind


def prepare(
    options: DataOptions,
    tokenizer: Any,
    *,
    context_length: int | None,
    vocabulary: Vocabulary | None = None,
    rows: Any = None,
    eval_rows: Any = None,
    fingerprints: Container[str] = (),
    kind: RowKind | None = None,
) -> PreparedData:
    """Tokenize the data, or find it in the cache, and set the held-out rows aside.

    `rows` and `eval_rows` stand in for the files: a `datasets.Dataset` or a list of dicts. `fingerprints` are those
    that the run or the study has recorded, if it exists already. By default the rows show their `kind`.
    """
    check_columns(options)
    limit = options.max_length or context_length
    if limit is not None and not 2 <= limit <= (context_length or limit):
        most = f" and at most the model's context length, {context_length:,}" if context_length else ""
        raise LoraFfnError(f"--max-length cannot be {limit:,}. It must be at least 2{most}.")
    chat = ChatFormat(tokenizer, options, vocabulary)
    demo = rows is None and not options.data
    sources = find_sources(options, rows)
    eval_sources = None
    if eval_rows is not None or options.eval_data or options.eval_split:
        names = options.eval_data or options.data
        if eval_rows is None and not names:
            raise LoraFfnError("--eval-split needs a data set, folder or workbook in --eval-data or --data.")
        eval_sources = find_sources(options.replace(data=names, split=options.eval_split), eval_rows, held_out=True)
        # A folder of data often holds the evaluation file as well.
        sources = [source for source in sources if source.name not in {s.name for s in eval_sources}] or sources

    kind = kind or detect_kind((fields for source in sources for _, fields in source.rows()), options)
    check_kind(options, kind)
    if demo and kind in ("pairs", "labelled"):
        raise LoraFfnError("The demo task has no preferences. Pass --data.")
    corpus = partial(_corpus, kind=kind, options=options, limit=limit)
    all_rows, summary = corpus(sources, chat)
    left_out, unused, notices = summary.left_out, summary.unused_columns, summary.notices
    remembered = chat.options.replace(system=chat.options.system or summary.system or None)
    train, held_out = all_rows, None
    if eval_sources:
        # Evaluation rows get the shared system prompt as they get --system, unless the run began without that.
        asked = chat if remembered.system == chat.options.system else ChatFormat(chat.tokenizer, remembered, vocabulary)
        if fingerprints and asked is not chat:
            with suppress(LoraFfnError):
                bare, _ = corpus(eval_sources, chat)
                asked = chat if _fingerprint(train, bare) in fingerprints else asked
        held_out, summary = corpus(eval_sources, asked)
        left_out |= {f"{reason} (evaluation data)": count for reason, count in summary.left_out.items()}
        unused = sorted({*unused, *summary.unused_columns})
        notices += [notice for notice in summary.notices if notice not in notices]
        if overlap := held_out.overlap(train):
            notices.append(
                f"The prompts of {count_rows(overlap)} of the evaluation data are also trained on, "
                "so the held-out scores will be too good."
            )
    elif options.eval_fraction:
        seed = options.seed if options.split_seed is None else options.split_seed
        train, drawn = all_rows.split(options.eval_fraction, seed, options.max_eval_rows)
        held_out = drawn if len(drawn) else None
        if held_out is None:
            notices.append("There are too few different prompts to hold any out. Pass --eval-data to evaluate.")
    notices += _format_notices(chat, all_rows)
    fingerprint = _fingerprint(train, held_out)
    return PreparedData(
        train, held_out, all_rows, demo, left_out, unused, notices, fingerprint, remembered, chat.tokenizer
    )


def _fingerprint(train: Corpus, held_out: Corpus | None) -> str:
    digests = "".join(corpus.fingerprint for corpus in (train, held_out) if corpus is not None)
    return hashlib.sha256(digests.encode()).hexdigest()[:32]


def _corpus(
    sources: list[Source], chat: ChatFormat, kind: RowKind, options: SourceOptions, limit: int | None
) -> tuple[Corpus, Summary]:
    key = [chat.identity(), repr((kind, limit, options.encoding, options.skip_invalid))]
    key += [part for source in sources for part in (source.name, source.digest())]
    build = partial(build_corpus, sources=sources, chat=chat, kind=kind, limit=limit, skip_invalid=options.skip_invalid)
    entry = cached_entry(key, build)
    summary = Summary(**json.loads((entry.folder / SUMMARY).read_bytes()))
    return Corpus.open(entry.folder, entry, kind), replace(summary, notices=_source_notices(sources) + summary.notices)


def _source_notices(sources: list[Source]) -> list[str]:
    return list(dict.fromkeys(source.notice for source in sources if source.notice))


def _format_notices(chat: ChatFormat, corpus: Corpus) -> list[str]:
    if not (first := corpus.conversation(0)).messages:
        kind = "Pre-tokenized rows are" if first.example else "Plain text is"
        return [f"{kind} trained without the system prompt."] if chat.options.system else []
    if chat.is_plain:
        return ["The model has no chat template, so each row is its prompt, its completion and EOS."]
    source = str(chat.tokenizer.chat_template)
    unused = [name for name in chat.options.chat_template_kwargs or () if name not in source]
    notices = [f'The chat template does not use "{name}" (--chat-template-kwargs).' for name in unused]
    ending = chat.template.ending
    if not ending.written and ending.stop == chat.tokenizer.eos_token:
        notices.append(f"The chat template ends replies with no token of this model, so {ending.stop} is added.")
    return notices


def read_conversations(options: Any, rows: Any = None, *, need_replies: bool = True) -> Iterator[Conversation]:
    """The rows as conversations, untokenized. `options` are both `SourceOptions` and `FormatOptions`.

    Without `need_replies`, a row may be a prompt alone, and plain text is a prompt. An invalid row raises once the
    rest have been counted.
    """
    check_columns(options)
    resolved, issues = resolve_system(options), RowIssues()
    sources = find_sources(options, rows)
    usable = False
    for _, conversation in issues.read(sources, resolved, partial(read_reply, need_replies=need_replies)):
        if options.skip_invalid or not issues.counts[INVALID]:
            usable = True
            yield conversation
    issues.check(sources, usable=usable, skip_invalid=options.skip_invalid)
    for notice in _source_notices(sources) + issues.notices():
        log.warning(notice)
