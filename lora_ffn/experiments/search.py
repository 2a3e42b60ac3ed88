"""Find a learning rate by successive halving.

Every trial follows the full-length schedule and is only paused, so the winner's early steps are not spent twice.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Search:
    """When rates are dropped, in sixths of a run.

    A high rate often spikes in its first steps, and its noise hides its lead until the schedule has decayed. So the
    first cut waits out the spikes, and the second comes when a cosine schedule is down to a quarter.
    """

    halve_at: int = 2
    choose_at: int = 4
    reach: float = 0.1
    """At the second cut, a higher rate that trails by less than this share goes on too, and the final losses decide."""

    def rungs(self, rates: int, steps: int) -> list[tuple[int, int]]:
        """(step, rates kept): first half, but at least two, and then one."""
        half = max(2, math.ceil(rates / 2))
        cuts = [(self.halve_at, half)] * (rates > half) + [(self.choose_at, 1)] * (rates > 1)
        return [(math.ceil(steps * sixths / 6), kept) for sixths, kept in cuts]

    def extra_steps(self, rates: int, steps: int) -> int:
        """The steps that the losers cost, unless one is within reach."""
        total = 0
        for step, kept in self.rungs(rates, steps):
            total, rates = total + (rates - kept) * step, kept
        return total

    def rank(self, lrs: Sequence[float], steps: int, loss_at: Callable[[float, int], float]) -> list[float]:
        """The rates, best first. `loss_at(lr, step)` trains that far, and is infinite for a trial that diverged."""
        ranked, alive = list(lrs), len(lrs)
        for step, kept in self.rungs(len(lrs), steps):
            losses = {lr: loss_at(lr, step) for lr in ranked[:alive]}
            ranked[:alive], alive = sorted(losses, key=losses.__getitem__), kept
            first, second = ranked[:2]
            if kept == 1 and second > first and losses[second] < (1 + self.reach) * losses[first]:
                ranked[:2] = sorted(ranked[:2], key=lambda lr: loss_at(lr, steps))
        return ranked
