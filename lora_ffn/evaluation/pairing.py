"""Put several runs on the same rows, so that their scores can be paired."""

import json
from collections.abc import Sequence

from lora_ffn.data.conversation import Conversation
from lora_ffn.data.corpus import Corpus
from lora_ffn.errors import LoraFfnError
from lora_ffn.evaluation.preferences import LOGPROBS, REWARDS
from lora_ffn.loading.target import Target


def same_rows(corpora: Sequence[Corpus], *, whole: bool, held_out: bool) -> list[Corpus]:
    """The rows that all have, in the first's order. `whole`: each holds every row of the same data."""
    if whole and len(set(map(len, corpora))) == 1:  # the runs may word a row differently, by their prompt templates
        return list(corpora)
    places = [_places(corpus) for corpus in corpora]
    shared = sorted(rows for key in places[0] for rows in _paired(corpora, [own.get(key, []) for own in places]))
    if not shared:
        raise LoraFfnError(
            "These runs have no held-out row in common. Pass --data, with rows that none of them trained on."
            if held_out
            else "These runs leave out different rows, and make different prompts or answers of the rest, so the rows "
            "cannot be paired. Pass the columns and a --max-length that suit them all."
        )
    return [corpus.select(list(rows)) for corpus, rows in zip(corpora, zip(*shared, strict=True), strict=True)]


def _places(corpus: Corpus) -> dict[str, list[int]]:
    """The positions of the rows, by their content."""
    places: dict[str, list[int]] = {}
    for row in range(len(corpus)):
        places.setdefault(_content(corpus.conversation(row)), []).append(row)
    return places


def _paired(corpora: Sequence[Corpus], alike: list[list[int]]) -> list[tuple[int, ...]]:
    """Each corpus's rows of one content, in order. They may yet differ in a rejected reply, a system prompt or tools.

    If they do, and a run lacks some of them, nothing tells which. Then none is paired.
    """
    differ = (corpus[row] != corpus[rows[0]] for corpus, rows in zip(corpora, alike, strict=True) for row in rows[1:])
    return [] if len(set(map(len, alike))) > 1 and any(differ) else list(zip(*alike, strict=False))


def _content(row: Conversation) -> str:
    messages = [message for message in row.messages if message["role"] != "system"]
    return json.dumps([messages, row.text, row.example and row.example.input_ids, row.columns], sort_keys=True)


def unlike_metrics(targets: tuple[Target, Target], corpora: tuple[Corpus, Corpus]) -> dict[str, str]:
    """The metrics whose difference between two runs would say nothing about which is better, each with the reason."""
    unlike: dict[str, str] = {}
    if corpora[0].label_counts.tolist() != corpora[1].label_counts.tolist():
        reason = "learn different tokens of these rows, so their losses are not compared"
        unlike |= dict.fromkeys(["loss", *LOGPROBS, *(f"loss/{source}" for source in corpora[0].by_source())], reason)
    if corpora[0].kind in ("pairs", "labelled") and _reward_rule(targets[0]) != _reward_rule(targets[1]):
        unlike |= dict.fromkeys(REWARDS, "differ in their objective or their reference, so rewards are not compared")
    return unlike


def _reward_rule(target: Target) -> object:
    settings, reference = (target.record.settings, target.record.reference) if target.record else ({}, None)
    return target.base.model, settings.get("objective"), settings.get("beta"), reference and reference["fingerprint"]
