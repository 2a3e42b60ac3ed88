"""What an objective hands to an engine."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Protocol

import torch
from torch import Tensor

from lora_ffn.data.example import Example

ACTIVE = "active"  # as the name of an adapter: whichever the model has switched on

Group = Sequence[Example]
Metrics = dict[str, Tensor]
"""Scalars by name. Training follows the gradient of "loss", and logs them all."""
Loss = Callable[[int, list[Tensor]], Metrics]
"""From a group's index, and for each of its examples the log-probabilities of its labels in order."""


class Policy(Protocol):
    def logprobs(self, examples: Sequence[Example], *, adapter: str | None = ACTIVE) -> list[Tensor]:
        """For each example, the log-probabilities of its labels, without dropout or gradients. None: the base."""


@dataclass(frozen=True)
class Batch:
    """One step's work. Each figure is the sum over the groups divided by `count`, however the work is split."""

    groups: Sequence[Group]
    loss: Loss
    count: float
    dropout: bool = True
    """False for a loss that compares with `logprobs` or with the sampler, which have none."""

    def select(self, indices: Sequence[int]) -> "Batch":
        """Some of the groups, still weighted as parts of the whole."""
        groups = [self.groups[i] for i in indices]
        return replace(self, groups=groups, loss=lambda i, logprobs: self.loss(indices[i], logprobs))

    def evaluate(self, policy: Policy) -> Metrics:
        """The figures, without dropout or gradients."""
        logprobs = iter(policy.logprobs([example for group in self.groups for example in group]))
        return self.mean(self.loss(i, list(islice(logprobs, len(group)))) for i, group in enumerate(self.groups))

    def mean(self, by_group: Iterable[Metrics]) -> Metrics:
        values: dict[str, list[Tensor]] = {}
        for name, value in (item for metrics in by_group for item in metrics.items()):
            values.setdefault(name, []).append(value.detach())
        return {name: torch.stack(parts).sum(dtype=torch.float32) / self.count for name, parts in values.items()}
