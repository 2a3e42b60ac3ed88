"""Find a learning rate by successive halving.

Every trial follows the full-length schedule and is only paused, so the winner's early steps are not spent twice.
"""

import math
from collections.abc import Callable, Sequence


def rungs(rates: int, steps: int) -> list[tuple[int, int]]:
    """(step, rates kept): half, but at least two, after a sixth of the run, and one after a third."""
    half = max(2, math.ceil(rates / 2))
    return [(math.ceil(steps / 6), half)] * (rates > half) + [(math.ceil(steps / 3), 1)] * (rates > 1)


def extra_steps(rates: int, steps: int) -> int:
    """The steps that the losers cost."""
    total = 0
    for step, kept in rungs(rates, steps):
        total, rates = total + (rates - kept) * step, kept
    return total


def rank_rates(lrs: Sequence[float], steps: int, loss_at: Callable[[float, int], float]) -> list[float]:
    """The rates, best first. `loss_at(lr, step)` trains that far, and is infinite for a trial that diverged."""
    alive, dropped = list(lrs), list[float]()
    for step, kept in rungs(len(lrs), steps):
        losses = {lr: loss_at(lr, step) for lr in alive}
        alive.sort(key=losses.__getitem__)
        alive, dropped = alive[:kept], alive[kept:] + dropped
    return alive + dropped
