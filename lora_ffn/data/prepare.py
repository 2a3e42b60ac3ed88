"""From options to the corpora that training and evaluation read."""

import hashlib
import json
import logging
from collections.abc import Container, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate
from typing import Any

from lora_ffn.config.data import DataOptions, FormatOptions, RowKind, SourceOptions
from lora_ffn.data.build import INVALID, RowIssues, Summary, build_corpus, count_rows
from lora_ffn.data.cache import cached_entry
from lora_ffn.data.chat.format import ChatFormat, resolve_system
from lora_ffn.data.chat.new_tokens import with_tokens
from lora_ffn.data.chat.vocabulary import Vocabulary
from lora_ffn.data.conversation import Conversation
from lora_ffn.data.corpus import SUMMARY, Corpus
from lora_ffn.data.mix import mixed, split_each
from lora_ffn.data.read.sources import Source, find_sources, grouped_sources
from lora_ffn.data.rows.kinds import check_kind, detect_kind
from lora_ffn.data.rows.shapes import check_columns, read_reply
from lora_ffn.errors import LoraFfnError
from lora_ffn.terminal import counted

log = logging.getLogger(__name__)

Groups = dict[str, list[Source]]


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
    tokens: list[int] = field(default_factory=list)
    """The ids of `train_tokens`."""
    sources: list[str] = field(default_factory=list)
    """Their names, if they are mixed by weight. `train` then has repeats."""

    @property
    def kind(self) -> RowKind:
        return self.train.kind

    def mixture(self) -> list[str]:
        """For people, a line on each weighted source."""
        lines = []
        for name, rows in zip(self.sources, self.train.by_source().values(), strict=False):
            own, share = self.train.select(rows), len(rows) / len(self.train)
            distinct, learned = len(set(own.indices.tolist())), self.train.label_counts.sum()
            tokens = f" and {own.label_counts.sum() / learned:.0%} of the learned tokens" if learned else ""
            times = counted(round(len(own) / distinct, 1), "time")
            lines.append(f"{name}: {count_rows(distinct)}, {times} an epoch, {share:.0%} of the rows{tokens}")
        return lines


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

    `rows` and `eval_rows` stand in for the files: a table from Python, or a list of them. `fingerprints` are those
    that the run or the study has recorded, if it exists already. By default the rows show their `kind`.
    """
    check_columns(options)
    limit = options.max_length or context_length
    if limit is not None and not 2 <= limit <= (context_length or limit):
        most = f" and at most the model's context length, {context_length:,}" if context_length else ""
        raise LoraFfnError(f"--max-length cannot be {limit:,}. It must be at least 2{most}.")
    chat = ChatFormat(tokenizer, options, vocabulary)
    tokens: list[int] = []
    if options.train_tokens:
        tokenizer, tokens = with_tokens(chat.tokenizer, options.train_tokens)
        chat = ChatFormat(tokenizer, chat.options, vocabulary := chat.vocabulary.holding(tokens))
    demo = rows is None and not options.data
    groups, eval_groups = _groups(options, rows, eval_rows)
    sources = [source for group in groups.values() for source in group]
    kind = kind or detect_kind((fields for source in sources for _, fields in source.rows()), options)
    check_kind(options, kind)
    if demo and kind in ("pairs", "labelled"):
        raise LoraFfnError("The demo task has no preferences. Pass --data.")
    corpus = partial(_corpus, kind=kind, options=options, limit=limit)
    all_rows, summary = corpus(groups, chat)
    left_out, unused, notices = summary.left_out, summary.unused_columns, summary.notices
    remembered = chat.options.replace(system=chat.options.system or summary.system or None)
    seed = options.seed if options.split_seed is None else options.split_seed
    train, held_out = all_rows, None
    if options.eval_fraction and not eval_groups:
        split = split_each if options.data_weights else Corpus.split
        train, drawn = split(all_rows, options.eval_fraction, seed, options.max_eval_rows)
        held_out = drawn if len(drawn) else None
        if held_out is None:
            notices.append("There are too few different prompts to hold any out. Pass --eval-data to evaluate.")
        elif options.data_weights:
            few = (name for number, name in enumerate(groups, 1) if number not in drawn.by_source())
            notices += [f"{name} has too few different prompts to hold any out." for name in few]
    if options.data_weights:
        train, repeats = mixed(train, options.data_weights, list(groups), seed)
        notices += repeats
    if eval_groups:
        # Evaluation rows get the shared system prompt as they get --system, unless the run began without that.
        asked = chat if remembered.system == chat.options.system else ChatFormat(chat.tokenizer, remembered, vocabulary)
        if fingerprints and asked is not chat:
            with suppress(LoraFfnError):
                bare, _ = corpus(eval_groups, chat)
                asked = chat if _fingerprint(train, bare) in fingerprints else asked
        held_out, summary = corpus(eval_groups, asked)
        left_out |= {f"{reason} (evaluation data)": count for reason, count in summary.left_out.items()}
        unused = sorted({*unused, *summary.unused_columns})
        notices += [notice for notice in summary.notices if notice not in notices]
        if overlap := held_out.overlap(train):
            notices.append(
                f"The prompts of {count_rows(overlap)} of the evaluation data are also trained on, "
                "so the held-out scores will be too good."
            )
    notices += _format_notices(chat, all_rows)
    fingerprint = _fingerprint(train, held_out)
    names = list(groups) if options.data_weights else []
    return PreparedData(
        train,
        held_out,
        all_rows,
        demo,
        left_out,
        unused,
        notices,
        fingerprint,
        remembered,
        chat.tokenizer,
        tokens,
        names,
    )


def _groups(options: DataOptions, rows: Any, eval_rows: Any) -> tuple[Groups, Groups]:
    """The sources to train on and to evaluate on. Without weights, each side is one group."""

    def find(own: DataOptions, given: Any, held_out: bool) -> Groups:
        if options.data_weights:
            return grouped_sources(own, given, held_out=held_out)
        return {"": find_sources(own, given, held_out=held_out)}

    groups = find(options, rows, False)
    if options.data_weights and (len(groups) != len(options.data_weights) or len(groups) < 2):
        raise LoraFfnError(
            f"--data-weights has {counted(len(options.data_weights), 'value')} for {counted(len(groups), 'source')}. "
            "Name two or more in --data, and give each one weight."
        )
    if eval_rows is None and not (options.eval_data or options.eval_split):
        return groups, {}
    names = options.eval_data or options.data
    if eval_rows is None and not names:
        raise LoraFfnError("--eval-split needs a data set, folder or workbook in --eval-data or --data.")
    eval_groups = find(options.replace(data=names, split=options.eval_split), eval_rows, True)
    if options.data_weights and len(eval_groups) not in (1, len(groups)):
        raise LoraFfnError("With --data-weights, give --eval-data one source, or one for each of --data's, in order.")
    # A folder of data often holds the evaluation file as well.
    held_out = {source.name for group in eval_groups.values() for source in group}
    return {name: [s for s in own if s.name not in held_out] or own for name, own in groups.items()}, eval_groups


def _fingerprint(train: Corpus, held_out: Corpus | None) -> str:
    digests = "".join(corpus.fingerprint for corpus in (train, held_out) if corpus is not None)
    return hashlib.sha256(digests.encode()).hexdigest()[:32]


def _corpus(
    groups: Groups, chat: ChatFormat, kind: RowKind, options: SourceOptions, limit: int | None
) -> tuple[Corpus, Summary]:
    sources = [source for group in groups.values() for source in group]
    key = [chat.identity(), repr((kind, limit, options.encoding, options.skip_invalid))]
    key += [part for source in sources for part in (source.name, source.digest())]
    build = partial(build_corpus, sources=sources, chat=chat, kind=kind, limit=limit, skip_invalid=options.skip_invalid)
    entry = cached_entry(key, build)
    summary = Summary(**json.loads((entry.folder / SUMMARY).read_bytes()))
    ends = [sum(summary.source_rows[:count]) for count in accumulate(map(len, groups.values())) if len(groups) > 1]
    corpus = Corpus.open(entry.folder, entry, kind, ends)
    return corpus, replace(summary, notices=_source_notices(sources) + summary.notices)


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
