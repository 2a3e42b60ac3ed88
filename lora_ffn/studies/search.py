"""Find a learning rate by successive halving.

Every trial follows the full-length schedule and is only paused, so the winner's early steps are not spent twice.
A high rate often spikes in its first steps, and its noise hides its lead until the schedule has decayed. So the first
cut waits for a third of the run, and the second for two thirds.
"""

import math
from collections.abc import Callable, Sequence

REACH = 0.1  # at the second cut, a higher rate that trails by less than this share goes on too


def rungs(count: int, steps: int) -> list[tuple[int, int]]:
    """For `count` lrs, each cut's (step, number kept): first half, but at least two, and then one."""
    half = max(2, math.ceil(count / 2))
    cuts = [(1, half)] * (count > half) + [(2, 1)] * (count > 1)
    return [(math.ceil(steps * thirds / 3), kept) for thirds, kept in cuts]


def extra_steps(count: int, steps: int) -> int:
    """The steps that the losers cost, unless one is within reach."""
    total = 0
    for step, kept in rungs(count, steps):
        total, count = total + (count - kept) * step, kept
    return total


def rank(lrs: Sequence[float], steps: int, loss_at: Callable[[float, int], float]) -> list[float]:
    """The `lrs`, best first. `loss_at(lr, step)` trains that far, and is infinite for a trial that diverged."""
    ranked, alive = list(lrs), len(lrs)
    for step, kept in rungs(len(lrs), steps):
        losses = {lr: loss_at(lr, step) for lr in ranked[:alive]}
        ranked[:alive], alive = sorted(losses, key=losses.__getitem__), kept
        first, second = ranked[:2]
        if kept == 1 and second > first and losses[second] < losses[first] + REACH * abs(losses[first]):
            ranked[:2] = sorted(ranked[:2], key=lambda lr: loss_at(lr, steps))
    return ranked
