"""Where the variants stand on the evidence so far, and which of them need another seed."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from lora_ffn.config.study import VerdictOptions
from lora_ffn.studies.statistics import Differences


@dataclass(frozen=True)
class Standings:
    """Arrays are in the order of `names`."""

    names: list[str]
    means: np.ndarray
    cost: np.ndarray
    differences: Differences
    sign: int
    """1 where a higher score is better, and -1 where a lower one is."""
    options: VerdictOptions

    @classmethod
    def of(
        cls, scores: Mapping[str, np.ndarray], trainable: Mapping[str, int], metric: str, options: VerdictOptions
    ) -> Self:
        """`scores[variant]` is [seeds, rows]."""
        means, cost = np.array([own.mean() for own in scores.values()]), np.array([trainable[name] for name in scores])
        sign = -1 if metric == "loss" or options.lower_is_better else 1
        return cls(list(scores), means, cost, Differences.of(list(scores.values())), sign, options)

    def extended(self, seeds: int, rows: int) -> Self:
        return replace(self, differences=self.differences.extended(seeds, rows))

    @cached_property
    def lead(self) -> np.ndarray:
        """`lead[a, b]` is how much better a scored than b."""
        return self.sign * self.differences.mean

    @cached_property
    def half_widths(self) -> np.ndarray:
        return self.differences.half_widths(self.options.confidence, sequential=len(self.options.seed_counts) > 1)

    @cached_property
    def order(self) -> list[int]:
        """The best first. Means over different seeds are not paired, so they only break ties."""
        return np.lexsort((-self.sign * self.means, -(self.lead > 0).sum(axis=1))).tolist()

    @property
    def margin(self) -> float:
        return self.options.margin * abs(self.means[self.order[0]])

    @cached_property
    def beats(self) -> np.ndarray:
        return self.lead > self.half_widths

    @cached_property
    def behind(self) -> np.ndarray:
        return self.beats.any(axis=0)

    @cached_property
    def may_outdo(self) -> np.ndarray:
        """Whether a's interval lets it lead b by more than the margin."""
        return self.lead + self.half_widths > self.margin

    @cached_property
    def pick(self) -> int | None:
        """The cheapest variant that no other can outdo, if each cheaper one is shown to be behind.

        So without a true difference, a dearer variant is picked only if an interval fails.
        """
        pick = self._cheapest(~self.may_outdo.any(axis=0))
        if pick is None or self.differences.seeds.min() < 2:
            return None
        return pick if self.behind[self.cost < self.cost[pick]].all() else None

    @property
    def close(self) -> list[int]:
        """The calls that hold up a pick: the cheapest variant that is not behind, and those that may outdo it."""
        if self.pick is not None or (candidate := self._cheapest(~self.behind)) is None:
            return []
        return [index for index in self.order if index == candidate or self.may_outdo[index, candidate]]

    @property
    def is_futile(self) -> bool:
        """Whether even twice the allowed seeds would give no pick, if the differences stayed as they are."""
        return self.extended(2 * self.options.seed_counts[-1], self.differences.rows).pick is None

    def _cheapest(self, among: np.ndarray) -> int | None:
        return min((index for index in self.order if among[index]), key=lambda index: self.cost[index], default=None)


def add_seeds(names: list[str], options: VerdictOptions, run: Callable[[dict[str, int]], Standings]) -> Standings:
    """Give seeds to the close calls until none is left, they have all that the options allow, or that is futile.

    `run` trains each variant on its number of seeds, and leaves out those that diverge.
    """
    counts = dict.fromkeys(names, options.seed_counts[0])
    while True:
        standings = run(counts)
        close = [standings.names[index] for index in standings.close]
        fewest = min((counts[name] for name in close), default=0)
        most = options.seed_counts[-1]
        may_give_up = fewest > max(2, most / 2)  # from fewer seeds, the projection would forgo many verdicts
        if len(close) < 2 or fewest >= most or (may_give_up and standings.is_futile):
            return standings
        counts = counts | {name: fewest + 1 for name in close if counts[name] == fewest}
