"""From scores to a recommendation: the cheapest variant that is shown to be good enough, or none."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Literal

import numpy as np

from lora_ffn.config.study import VerdictOptions
from lora_ffn.studies.statistics import Differences, paired_differences


@dataclass(frozen=True)
class Difference:
    """The first variant's score less the second's, with its confidence interval."""

    first: str
    second: str
    mean: float
    low: float
    high: float


@dataclass(frozen=True)
class Verdict:
    kind: Literal["winner", "good_enough", "too_thin"]
    """winner: it beats every other variant. good_enough: it is the cheapest within the margin of the best."""
    variant: str
    """The recommended variant, or where the evidence is too thin, the one that happened to score best."""
    sentence: str
    differences: list[Difference]


def judge(
    scores: Mapping[str, np.ndarray], trainable: Mapping[str, int], metric: str, options: VerdictOptions
) -> Verdict:
    """`scores[variant]` is [seeds, rows].

    A variant is recommended when no interval lets another lead it by more than the margin, and each cheaper one is
    shown to be behind. So without a true difference, a dearer variant is recommended only if an interval fails.
    """
    sign = -1 if metric == "loss" or options.lower_is_better else 1
    names = sorted(scores, key=lambda name: -sign * scores[name].mean())
    table = np.stack([scores[name] for name in names])
    raw = paired_differences(table, options.confidence)
    differences = [
        Difference(names[a], names[b], float(raw.mean[a, b]), float(raw.low[a, b]), float(raw.high[a, b]))
        for a, b in combinations(range(len(names)), 2)
    ]
    lead = Differences(sign * raw.mean, raw.half_width)
    margin = options.margin * abs(table[0].mean())
    good_enough = lead.high.max(axis=0) <= margin
    behind = lead.low.max(axis=0) > 0
    cost = np.array([trainable[name] for name in names])
    pick = min(np.flatnonzero(good_enough), key=lambda index: cost[index], default=None)

    best = f"{names[0]} scored best ({metric} {table[0].mean():.4g})"
    within = f"within {100 * options.margin:g}% ({margin:.2g}) of the best {metric}"
    sure = f"at {100 * options.confidence:g}% confidence"
    if len(names) == 1:
        sentence = f"There is nothing to compare with {names[0]} ({metric} {table[0].mean():.4g})."
    elif table.shape[1] == 1:
        sentence = f"The evidence is too thin to tell: {best}, but one seed cannot set that apart from luck; add seeds."
    elif pick is None or not behind[cost < cost[pick]].all():
        trailing = f"; {_listed(np.array(names)[behind].tolist())} measurably behind" if behind.any() else ""
        sentence = (
            f"The evidence is too thin to tell which adapter is the cheapest {within} {sure}: "
            f"{best}{trailing}; add seeds or test rows."
        )
    else:
        wins = bool((np.delete(lead.low[pick], pick) > 0).all())
        sentence = (
            f"Use {names[pick]} ({cost[pick]:,} parameters, {metric} {table[pick].mean():.4g}): {sure}, it "
            f"{'beats every other adapter and ' if wins else ''}is the cheapest that is shown to be {within}."
        )
        return Verdict("winner" if wins else "good_enough", names[pick], sentence, differences)
    return Verdict("too_thin", names[0], sentence, differences)


def _listed(names: Sequence[str]) -> str:
    return f"{names[0]} is" if len(names) == 1 else f"{', '.join(names[:-1])} and {names[-1]} are"
