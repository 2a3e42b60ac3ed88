"""Score the sampled replies to some rows with every reward."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched
from statistics import fmean
from typing import Any

from transformers import TrainerState

from lora_ffn.data.chat.format import ChatFormat
from lora_ffn.data.corpus import Corpus
from lora_ffn.generation.answers import answer_reader
from lora_ffn.generation.choose import Completion
from lora_ffn.generation.decode import reply_text
from lora_ffn.rewards.reward import Attempt, Reward, RewardError


@dataclass(frozen=True)
class Rollout:
    """A scored reply."""

    completion: Completion
    text: str
    scores: dict[str, float | None]
    """By reward, without its weight."""
    reward: float | None
    """The weighted sum. None if no reward applies."""
    extras: dict[str, Any]
    """What the rewards gave to `log_extra`."""
    logged: dict[str, float]
    """The means of what they gave to `log_metric`, in the call that scored this reply."""


def score_groups(
    rewards: Sequence[Reward],
    chat: ChatFormat,
    rows: Corpus,
    completions: Sequence[Completion],
    state: TrainerState | None = None,
) -> list[list[Rollout]]:
    """A group for each row, from finished `completions`, of which each row has equally many in turn."""
    if not completions:
        return []
    size, answer, attempts = len(completions) // len(rows), answer_reader(chat.template), []
    for index, group in enumerate(batched(completions, size)):
        row = rows.conversation(index)
        expected = answer(row.answer)
        for own in group:
            text = chat.tokenizer.decode(own.reply, skip_special_tokens=True, clean_up_tokenization_spaces=False)
            found = answer(reply_text(chat.tokenizer, own.reply))
            attempts.append(Attempt(row, int(rows.indices[index]) + 1, own.tokens, text, found, expected))

    metrics: dict[str, list[float]] = {}
    extras: dict[str, list[Any]] = {}
    hooks = {
        "trainer_state": state or TrainerState(),
        "log_metric": lambda name, value: metrics.setdefault(name, []).append(float(value)),
        "log_extra": lambda column, values: extras.update({str(column): list(values)}),
    }
    scores = {reward.name: reward(attempts, **hooks) for reward in rewards}
    logged, rollouts = {name: fmean(values) for name, values in metrics.items()}, []
    for i, (completion, attempt) in enumerate(zip(completions, attempts, strict=True)):
        own_scores = {name: values[i] for name, values in scores.items()}
        parts = [reward.weight * score for reward in rewards if (score := own_scores[reward.name]) is not None]
        own_extras = {name: values[i] for name, values in extras.items() if i < len(values)}
        rollouts.append(
            Rollout(completion, attempt.text, own_scores, sum(parts) if parts else None, own_extras, logged)
        )
    return [list(group) for group in batched(rollouts, size)]


def applied(rollouts: Sequence[Rollout]) -> list[float]:
    """The rewards that exist, of which there must be some."""
    if not (found := [rollout.reward for rollout in rollouts if rollout.reward is not None]):
        raise RewardError(
            f"Every reward returned None for all {len(rollouts):,} replies, so there is nothing to score."
        )
    return found
