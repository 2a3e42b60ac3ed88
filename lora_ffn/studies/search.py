"""Find a learning rate by successive halving.

Every trial follows the full-length schedule and is only paused, so the winner's early steps are not spent twice.
A high rate often spikes in its first steps, and its noise hides its lead until the schedule has decayed. So the first
cut waits for a third of the run, and the second for two thirds.
"""

import math
from collections.abc import Callable, Sequence

REACH = 0.1  # at the second cut, a higher rate that trails by less than this share goes on too


def rungs(rates: int, steps: int) -> list[tuple[int, int]]:
    """(step, rates kept): first half, but at least two, and then one."""
    half = max(2, math.ceil(rates / 2))
    cuts = [(1, half)] * (rates > half) + [(2, 1)] * (rates > 1)
    return [(math.ceil(steps * thirds / 3), kept) for thirds, kept in cuts]


def extra_steps(rates: int, steps: int) -> int:
    """The steps that the losers cost, unless one is within reach."""
    total = 0
    for step, kept in rungs(rates, steps):
        total, rates = total + (rates - kept) * step, kept
    return total


def rank(lrs: Sequence[float], steps: int, loss_at: Callable[[float, int], float]) -> list[float]:
    """The rates, best first. `loss_at(lr, step)` trains that far, and is infinite for a trial that diverged."""
    ranked, alive = list(lrs), len(lrs)
    for step, kept in rungs(len(lrs), steps):
        losses = {lr: loss_at(lr, step) for lr in ranked[:alive]}
        ranked[:alive], alive = sorted(losses, key=losses.__getitem__), kept
        first, second = ranked[:2]
        if kept == 1 and second > first and losses[second] < (1 + REACH) * losses[first]:
            ranked[:2] = sorted(ranked[:2], key=lambda lr: loss_at(lr, steps))
    return ranked
