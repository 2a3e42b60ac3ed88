"""Metrics as sums over independent units, which gives each a total and a confidence interval."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np
from sacrebleu import BLEU, CHRF
from scipy import stats

Interval = tuple[float, float]
CONFIDENCE = 0.95
ANY, SHARE = (-np.inf, np.inf), (0.0, 1.0)


@dataclass(frozen=True)
class Estimate:
    """A metric's total, with one jackknife pseudo-value for each unit. Their mean is the total."""

    value: float
    values: np.ndarray
    limits: Interval = ANY
    """What the total can be. No interval goes beyond it."""

    def interval(self) -> Interval | None:
        """The 95% confidence interval, or None for a single unit."""
        count = len(self.values)
        # A t interval has no width where every answer is right, or every one wrong.
        if self.limits == SHARE and count > 1 and np.allclose(self.values * (1 - self.values), 0):
            low, high = stats.binomtest(round(self.value * count), count).proportion_ci(CONFIDENCE, "wilson")
            return float(low), float(high)
        return _t_interval(self.values, self.limits)

    def gain_over(self, other: "Estimate") -> Interval | None:
        """The 95% interval of this total less another's on the same rows, paired."""
        span = self.limits[1] - self.limits[0]
        return _t_interval(self.values - other.values, (-span, span))


def _t_interval(values: np.ndarray, limits: Interval) -> Interval | None:
    if len(values) < 2:
        return None
    half = stats.t.ppf((1 + CONFIDENCE) / 2, len(values) - 1) * stats.sem(values)
    return max(float(values.mean() - half), limits[0]), min(float(values.mean() + half), limits[1])


def _ratio(sums: np.ndarray) -> float:
    return sums[0] / sums[1]


def estimate(
    counts: Sequence[Sequence[float]],
    units: Sequence[int],
    total: Callable[[np.ndarray], float] = _ratio,
    *,
    limits: Interval = ANY,
) -> Estimate:
    """`total` of the summed `counts` [items, k], by default the first sum over the second. Item i is in `units[i]`."""
    labels, index = np.unique(units, return_inverse=True)
    sums = np.zeros((len(labels), len(counts[0])))
    np.add.at(sums, index, counts)
    whole = sums.sum(axis=0)
    value = float(total(whole))
    without = np.array([total(whole - unit) for unit in sums] if len(sums) > 1 else [value])
    return Estimate(value, value + (len(sums) - 1) * (without.mean() - without), limits)


def overlap(
    name: str, predictions: Sequence[str], references: Sequence[Sequence[str]], units: Sequence[int]
) -> Estimate:
    """Corpus "bleu" or "chrf" with sacrebleu's default settings, from 0 to 100."""
    metric = BLEU(force=True) if name == "bleu" else CHRF()
    counts = metric._extract_corpus_statistics(predictions, list(zip_longest(*references)))
    return estimate(
        counts, units, lambda sums: metric._compute_score_from_stats(sums.astype(int).tolist()).score, limits=(0, 100)
    )
