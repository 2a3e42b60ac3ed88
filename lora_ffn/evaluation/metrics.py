"""Metrics as sums over independent units, which gives each a total and a confidence interval."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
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
    counted: "Estimate | None" = None
    """The same total on only the units that count towards it, where some do not."""

    def interval(self) -> Interval | None:
        """The 95% confidence interval, or None for a single unit."""
        if self.counted:
            return self.counted.interval()
        count = len(self.values)
        # A t interval has no width where every answer is right, or every one wrong.
        if self.limits == SHARE and count > 1 and np.allclose(self.values * (1 - self.values), 0):
            low, high = stats.binomtest(round(self.value * count), count).proportion_ci(CONFIDENCE, "wilson")
            return float(low), float(high)
        return _t_interval(self.values, self.limits)

    def gain_over(self, other: "Estimate") -> Interval | None:
        """The 95% interval of this total less another's on the same rows, paired."""
        if len(self.values) != len(other.values):  # one model's template tells prompts apart that the other's does not
            return None
        span = self.limits[1] - self.limits[0]
        return _t_interval(self.values - other.values, (-span, span))


@dataclass(frozen=True)
class Measured:
    """What one metric makes of some replies."""

    tallies: dict[str, Estimate]
    rows: dict[str, list[float | None]]
    """Figures for each reply. None where one does not apply."""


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


def mean_where(values: Sequence[float | None], units: Sequence[int], *, limits: Interval = ANY) -> Estimate:
    """The mean of the values that are not None. All units stay, so that it pairs with another model's."""
    kept = [((value, 1), unit) for value, unit in zip(values, units, strict=True) if value is not None]
    counted = estimate([count for count, _ in kept], [unit for _, unit in kept], limits=limits)
    if len(kept) == len(values):
        return counted
    counts = [(value or 0, value is not None) for value in values]
    whole = estimate(counts, units, lambda sums: _ratio(sums) if sums[1] else counted.value, limits=limits)
    return replace(whole, counted=counted)


def overlap(
    name: str, predictions: Sequence[str], references: Sequence[Sequence[str]], units: Sequence[int]
) -> Measured:
    """Corpus "bleu" or "chrf" with sacrebleu's default settings, from 0 to 100, and each reply's sentence score."""
    metric, sentence = (BLEU(force=True), BLEU(effective_order=True)) if name == "bleu" else (CHRF(), CHRF())
    counts = metric._extract_corpus_statistics(predictions, list(zip_longest(*references)))
    total = estimate(
        counts, units, lambda sums: metric._compute_score_from_stats(sums.astype(int).tolist()).score, limits=(0, 100)
    )
    return Measured({name: total}, {name: [sentence._compute_score_from_stats(own).score for own in counts]})
