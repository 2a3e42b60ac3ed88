"""The standings as a recommendation: the cheapest variant that is shown to be good enough, or what would show it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Literal

from lora_ffn.config.study import MOST_SEEDS
from lora_ffn.studies.standings import Standings

ROW_MULTIPLES = (1, 2, 4, 8, 16, 32)


@dataclass(frozen=True)
class Difference:
    """The first variant's score less the second's, with its confidence interval."""

    first: str
    second: str
    mean: float
    low: float
    high: float


@dataclass(frozen=True)
class Evidence:
    seeds: int
    row_multiple: int
    """Of the present test rows."""


@dataclass(frozen=True)
class Verdict:
    kind: Literal["winner", "good_enough", "too_thin"]
    """winner: it beats every other variant. good_enough: it is the cheapest within the margin of the best."""
    variant: str
    """The recommended variant, or where the evidence is too thin, the one that happened to score best."""
    sentence: str
    differences: list[Difference]
    """Of all pairs, starting with those of the variant that scored best."""
    needed: Evidence | None = None
    """What would settle a thin verdict, if the differences and their variances stayed as they are."""


def judge(standings: Standings, metric: str) -> Verdict:
    names, options, pick, first = standings.names, standings.options, standings.pick, standings.order[0]
    differences = [_difference(standings, *pair) for pair in combinations(standings.order, 2)]
    best = f"{names[first]} scored best ({metric} {standings.means[first]:.4g})"
    within = f"within {100 * options.margin:g}% ({standings.margin:.2g}) of the best {metric}"
    sure, needed = f"at {100 * options.confidence:g}% confidence", None
    if len(names) == 1:
        sentence = f"There is nothing to compare with {names[0]} ({metric} {standings.means[0]:.4g})."
    elif standings.differences.seeds.min() == 1:
        sentence = f"The evidence is too thin to tell: {best}, but one seed cannot set that apart from luck; add seeds."
    elif pick is None:
        behind = [names[index] for index in standings.order if standings.behind[index]]
        trailing = f"; {_listed(behind)} measurably behind" if behind else ""
        needed = _needed(standings)
        bound = (standings.lead + standings.half_widths)[:, first].max()
        best += f", and no other is better by more than {bound:.2g}" if bound < math.inf else ""
        sentence = (
            f"The evidence is too thin to tell which adapter is the cheapest {within} {sure}: {best}{trailing}. "
            f"{_advice(standings, needed)}"
        )
    else:
        wins = standings.beats[pick].sum() == len(names) - 1
        sentence = (
            f"Use {names[pick]} ({standings.cost[pick]:,} parameters, {metric} {standings.means[pick]:.4g}): {sure}, "
            f"it {'beats every other adapter and ' if wins else ''}is the cheapest that is shown to be {within}."
        )
        return Verdict("winner" if wins else "good_enough", names[pick], sentence, differences)
    return Verdict("too_thin", names[first], sentence, differences, needed)


def _difference(standings: Standings, a: int, b: int) -> Difference:
    mean, half_width = float(standings.differences.mean[a, b]), float(standings.half_widths[a, b])
    return Difference(standings.names[a], standings.names[b], mean, mean - half_width, mean + half_width)


def _needed(standings: Standings) -> Evidence | None:
    """The cheapest that would do. A study can gain seeds, but for more rows it starts again."""
    seeds, rows = int(standings.differences.seeds.max()), standings.differences.rows
    plans = [Evidence(count, multiple) for multiple in ROW_MULTIPLES for count in range(seeds, MOST_SEEDS + 1)]
    plans.sort(key=lambda plan: plan.seeds * plan.row_multiple**0.5 - seeds * (plan.row_multiple == 1))
    settling = (plan for plan in plans if standings.extended(plan.seeds, rows * plan.row_multiple).pick is not None)
    return next(settling, None) if rows > 1 else None


def _advice(standings: Standings, needed: Evidence | None) -> str:
    if needed is None:
        return "No affordable number of seeds would settle it. Raise --margin with --resume, or test on far more rows."
    opening = f"If the differences stay as they are, about {needed.seeds} seeds"
    if needed.row_multiple > 1:
        return (
            f"{opening} and {needed.row_multiple} times the test rows would settle it: start a new study with more "
            "held-out rows and --score-rows, or raise --margin with --resume."
        )
    how = "more --seeds" if standings.options.seeds else f"--max-seeds {needed.seeds}"
    return f"{opening} would settle it: --resume with {how}."


def _listed(names: Sequence[str]) -> str:
    return f"{names[0]} is" if len(names) == 1 else f"{', '.join(names[:-1])} and {names[-1]} are"
