"""Put several runs on the same rows, so that their scores can be paired."""

import json
from collections import Counter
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
    shared = [key for key in places[0] if all(key in own for own in places)]
    if not shared:
        raise LoraFfnError(
            "These runs have no held-out row in common. Pass --data, with rows that none of them trained on."
            if held_out
            else "These runs leave out different rows, and make different prompts or answers of the rest, so the rows "
            "cannot be paired. Pass the columns and a --max-length that suit them all."
        )
    return [corpus.select([own[key] for key in shared]) for corpus, own in zip(corpora, places, strict=True)]


def _places(corpus: Corpus) -> dict[tuple[str, int], int]:
    """Each row's position, by its content and by how often that has come before."""
    seen: Counter[str] = Counter()
    places = {}
    for row in range(len(corpus)):
        content = _content(corpus.conversation(row))
        places[content, seen[content]] = row
        seen[content] += 1
    return places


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
