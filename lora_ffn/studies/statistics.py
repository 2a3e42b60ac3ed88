"""Paired confidence intervals for differences between variants, over seeds and rows at once."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import comb
from typing import Self

import numpy as np
from scipy.special import stdtrit

# Both were set by simulation, so that the intervals hold where one or two variants are far noisier than the rest.
ALIKE = 2  # a pair's variance over seeds may be this many times that of the other variants, and still share theirs
MOST_POOLED = 2.5  # the pool counts for at most this many pairs' degrees of freedom


@dataclass(frozen=True)
class Differences:
    """`mean[a, b]` is variant a's score less variant b's, on the `seeds[a, b]` seeds that both have."""

    mean: np.ndarray
    seed_variance: np.ndarray
    """Of one seed's difference, over all rows."""
    row_variance: np.ndarray
    """Of one row's difference, over those seeds."""
    residual_variance: np.ndarray
    """Of the difference on one seed and one row, beyond what the seed and the row explain. Both above include some."""
    seeds: np.ndarray
    rows: int

    @classmethod
    def of(cls, scores: Sequence[np.ndarray]) -> Self:
        """From each variant's scores [seeds, rows]. One with fewer seeds has the first of the others'."""
        counts = np.array([len(own) for own in scores])
        mean, seed_variance, row_variance, residual = np.zeros((4, len(scores), len(scores)))
        for count in np.unique(counts):
            having = np.flatnonzero(counts >= count).tolist()
            table, block = np.stack([scores[index][:count] for index in having]), np.ix_(having, having)
            by_seed, by_row = (means[:, None] - means for means in (table.mean(axis=2), table.mean(axis=1)))
            mean[block] = by_seed.mean(axis=-1)
            seed_variance[block], row_variance[block] = _variance(by_seed), _variance(by_row)
            rest = table - table.mean(axis=1, keepdims=True)
            rest -= rest.mean(axis=2, keepdims=True)
            freedom = max(1, (count - 1) * (table.shape[2] - 1))
            residual[block] = np.array([((own - rest) ** 2).sum(axis=(1, 2)) for own in rest]) / freedom
        return cls(mean, seed_variance, row_variance, residual, np.minimum.outer(counts, counts), scores[0].shape[1])

    def extended(self, seeds: int, rows: int) -> Self:
        """The same means and sources of noise, had they come from more evidence, which averages the residual away."""

        def averaged(variance: np.ndarray, before: np.ndarray | int, after: np.ndarray | int) -> np.ndarray:
            return variance - np.minimum(variance, self.residual_variance / before) * (1 - before / after)

        more = np.maximum(self.seeds, seeds)
        return replace(
            self,
            seed_variance=averaged(self.seed_variance, self.rows, rows),
            row_variance=averaged(self.row_variance, self.seeds, more),
            seeds=more,
            rows=rows,
        )

    def half_widths(self, confidence: float, *, sequential: bool = False) -> np.ndarray:
        """Of intervals that hold for all pairs together, and if `sequential`, for all numbers of seeds too.

        Every seed is scored on the same rows, so seeds and rows are crossed, and neither averages the other away. Each
        gets a half-width from its own variance and degrees of freedom, and these add in squares (Banerjee's interval,
        which stays valid with two or three seeds, where Satterthwaite's does not). One seed shows no variance between
        seeds: its intervals cover the rows alone.
        """
        apart = ~np.eye(len(self.mean), dtype=bool)
        if self.rows < 2 or len(self.mean) < 2:
            return np.where(apart, np.inf, 0)
        error, pairs = 1 - confidence, comb(len(self.mean), 2)
        squares = _t(self.rows - 1, error / pairs) ** 2 * self.row_variance / self.rows
        if self.seeds.min() > 1:
            spent = error * self._share(sequential)
            pooled, freedom, excess = self._pool()
            shared = _t(freedom, spent / pairs) ** 2 * pooled + _t(self.seeds - 1, spent) ** 2 * excess
            # With many seeds, t no longer has the slack to cover a pair that is somewhat noisier than the pool.
            squares += np.maximum(shared, _t(np.inf, spent / pairs) ** 2 * self.seed_variance) / self.seeds
        return np.sqrt(squares) * apart

    def _share(self, sequential: bool) -> np.ndarray | float:
        """The share of the error that the seeds' part of each interval may take."""
        if sequential:  # 1/4 with two seeds, 3/20 with three, 1/10... These add up to 1, so a study may always go on.
            return 3 / ((self.seeds + 1) * (self.seeds + 2))
        return 1 - 1 / self.seeds if len(self.seeds) > 2 else 1  # the rest covers a pool that is alike only by luck

    def _pool(self) -> tuple[float, float, np.ndarray]:
        """The variance over seeds that all pairs share, its degrees of freedom, and each pair's excess.

        A pair's few seeds say little about their variance, so all pairs pool it. But the pool would hide one unsteady
        variant. So what a pair has beyond `ALIKE` times the pool without either one of its variants is its own.
        """
        spare = self.seeds.diagonal() - 1
        weights = self.seeds - 1 - np.diag(spare)
        sums = weights * self.seed_variance
        excess = np.zeros_like(sums)
        if len(sums) > 2:
            without = (sums.sum() - 2 * sums.sum(axis=1)) / (weights.sum() - 2 * weights.sum(axis=1))
            excess = np.maximum(0, self.seed_variance - ALIKE * np.minimum.outer(without, without))
        freedom = min(spare.sum() - spare.max(), MOST_POOLED * np.sort(spare)[-2])
        return sums.sum() / weights.sum(), freedom, excess


def _variance(values: np.ndarray) -> np.ndarray | float:
    return values.var(axis=-1, ddof=1) if values.shape[-1] > 1 else 0.0


def _t(degrees_of_freedom: np.ndarray | float, error: np.ndarray | float) -> np.ndarray:
    """The two-sided critical value."""
    return -stdtrit(degrees_of_freedom, error / 2)
