"""What the losses on pairs share: the reference, the supervised term and the figures."""

from collections.abc import Callable
from dataclasses import dataclass, fields

import torch
from torch import Tensor

from lora_ffn.config.objective import ObjectiveOptions
from lora_ffn.data.corpus import Corpus
from lora_ffn.engine.batch import Batch, Metrics
from lora_ffn.objectives.context import Context, Work


@dataclass(frozen=True)
class Coefficients:
    """The numbers among a run's `ObjectiveOptions`. Those that its objective does not take are 0."""

    beta: float
    sft_weight: float
    simpo_gamma: float
    bad_weight: float

    @classmethod
    def of(cls, options: ObjectiveOptions) -> "Coefficients":
        return cls(*(getattr(options, entry.name) or 0.0 for entry in fields(cls)))


@dataclass(frozen=True)
class Side:
    """One reply. log π is the sum over its tokens."""

    logprob: Tensor
    length: int
    reference: Tensor | float | None
    """log π_ref, for a loss that has a reference."""

    @property
    def log_ratio(self) -> Tensor:
        assert self.reference is not None
        return self.logprob - self.reference

    @property
    def mean_logprob(self) -> Tensor:
        return self.logprob / self.length

    def reward(self, beta: float) -> Tensor:
        return beta * (self.mean_logprob if self.reference is None else self.log_ratio)


PairLoss = Callable[[Side, Side, Coefficients], Tensor]
"""Of the chosen and the rejected reply."""


def pair_figures(chosen: Side, rejected: Side, beta: float) -> Metrics:
    rewards = chosen.reward(beta), rejected.reward(beta)
    return {
        "reward_accuracy": (1 + torch.sign(rewards[0] - rewards[1])) / 2,  # a tie counts as half
        "reward_margin": rewards[0] - rewards[1],
        "chosen_reward": rewards[0],
        "rejected_reward": rewards[1],
        "chosen_logprob": chosen.logprob,
        "rejected_logprob": rejected.logprob,
    }


def on_pairs(pair_loss: PairLoss, has_reference: bool, rows: Corpus, context: Context) -> Work:
    """The mean of `pair_loss`, plus `sft_weight` times the mean of -log π over the chosen replies' tokens."""
    pairs, options = list(rows), Coefficients.of(context.config)
    stored = context.reference_sums() if has_reference and context.updates else None
    token_weight = options.sft_weight * len(pairs) / sum(chosen.label_count for chosen, _ in pairs)

    def loss(index: int, logprobs: list[Tensor]) -> Metrics:
        sums = [own.sum() for own in logprobs]
        # Before the first update the policy is the reference, which then costs no pass and adds no rounding.
        references = stored[index] if stored else [own.detach() if has_reference else None for own in sums]
        chosen, rejected = map(Side, sums, map(len, logprobs), references)
        total = pair_loss(chosen, rejected, options) - token_weight * chosen.logprob
        return {"loss": total} | pair_figures(chosen, rejected, options.beta)

    return Work(Batch(pairs, loss, count=len(pairs), dropout=False))
