"""Paired confidence intervals for differences between variants, over seeds and rows at once."""

from dataclasses import dataclass
from math import comb, sqrt

import numpy as np
from scipy import stats


@dataclass(frozen=True)
class Differences:
    """`mean[a, b]` is variant a's score less variant b's, give or take `half_width[a, b]`."""

    mean: np.ndarray
    half_width: np.ndarray

    @property
    def low(self) -> np.ndarray:
        return self.mean - self.half_width

    @property
    def high(self) -> np.ndarray:
        return self.mean + self.half_width


def paired_differences(scores: np.ndarray, confidence: float) -> Differences:
    """Intervals for all pairs of variants that hold together, from scores [variants, seeds, rows].

    Every seed is scored on the same rows, so seeds and rows are crossed, and neither averages the other away. Each
    gets a half-width from its own variance and degrees of freedom, and the two add in squares (Banerjee's interval,
    which stays valid with two or three seeds, where Satterthwaite's does not). One seed shows no variance between
    seeds: its intervals cover the rows alone.
    """
    variants, seeds, rows = scores.shape
    pairs = scores[:, None] - scores[None, :]
    mean = pairs.mean(axis=(2, 3))
    if variants < 2:
        return Differences(mean, np.zeros_like(mean))
    if rows < 2:
        return Differences(mean, np.where(np.eye(variants), 0, np.inf))

    error = 1 - confidence
    error_per_pair = error / comb(variants, 2)
    over_rows = _half_width(pairs.mean(axis=2).var(axis=-1, ddof=1) / rows, rows - 1, error_per_pair)
    if seeds < 2:
        return Differences(mean, over_rows)

    # A pair's few seeds say little about their variance, so the pairs pool it. A pair that is noisier than the
    # pool keeps its own interval, at a level that holds the overall error in simulations with unequal variances.
    own = pairs.mean(axis=3).var(axis=-1, ddof=1) / seeds
    pooled = own.sum() / (variants * (variants - 1)) * (1 - np.eye(variants))
    over_seeds = np.maximum(
        _half_width(pooled, (variants - 1) * (seeds - 1), error_per_pair),
        _half_width(own, seeds - 1, error / sqrt(variants - 1)),
    )
    return Differences(mean, np.hypot(over_rows, over_seeds))


def _half_width(variance: np.ndarray, degrees_of_freedom: int, error: float) -> np.ndarray:
    return stats.t.isf(error / 2, degrees_of_freedom) * np.sqrt(variance)
