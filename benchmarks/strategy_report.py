"""The tables and the picture of strategies.py, by the rules of its plan."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np
from strategy_results import Outcome, Results, Run

from lora_ffn.studies.statistics import Differences

REFERENCE = "gate_up"
CONFIDENCE = 0.95
SAME = 0.02  # of the reference's loss


class Ratio(NamedTuple):
    """A geometric mean, and its interval."""

    mean: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.mean:.2f}x ({self.low:.2f} to {self.high:.2f})"


@dataclass(frozen=True)
class Table:
    """One stage on one task."""

    stage: str
    task: str
    runs: list[Run]
    results: Results
    seconds: dict[str, list[float]] = field(default_factory=dict)
    """Of some steps, by adapter."""

    @property
    def is_complete(self) -> bool:
        return all(run in self.results for run in self.runs)

    @cached_property
    def diverged(self) -> set[str]:
        return {run.strategy for run in self.runs if run in self.results and not self.results[run].rows}

    @cached_property
    def compared(self) -> dict[str, list[Outcome]]:
        """By strategy, on the seeds that all have finished. Empty until there are two."""
        runs = [run for run in self.runs if run.strategy not in self.diverged]
        seeds = {run.seed for run in runs} - {run.seed for run in runs if run not in self.results}
        compared: dict[str, list[Outcome]] = {}
        for run in runs:
            if run.seed in seeds and len(seeds) > 1:
                compared.setdefault(run.strategy, []).append(self.results[run])
        return compared

    def _difference(self, scores: list[np.ndarray], strategy: str, other: str) -> tuple[float, float]:
        """From the scores [seeds, rows] of all that are compared: one's mean less the other's, and its half-width."""
        found, pair = Differences.of(scores), tuple(map(list(self.compared).index, (strategy, other)))
        return float(found.mean[pair]), float(found.half_widths(CONFIDENCE)[pair])

    def _ratio(self, values: list[np.ndarray], strategy: str) -> Ratio:
        gap, half_width = self._difference([np.log(own) for own in values], strategy, REFERENCE)
        return Ratio(*np.exp([gap, gap - half_width, gap + half_width]))

    def gap(self, strategy: str, other: str = REFERENCE) -> tuple[float, float]:
        """Its loss less the other's, and the half-width of that."""
        losses = [np.array([one.rows for one in own]) / 1000 for own in self.compared.values()]
        return self._difference(losses, strategy, other)

    def loss(self, strategy: str) -> float:
        return fmean(one.loss for one in self.compared[strategy]) if strategy in self.compared else math.inf

    def clarity(self, strategy: str) -> float:
        """Its gap from the reference, in half-widths."""
        if not {strategy, REFERENCE} <= self.compared.keys():
            return math.inf
        gap, half_width = self.gap(strategy)
        return abs(gap) / half_width

    def call(self, strategy: str) -> str:
        gap, half_width = self.gap(strategy)
        calls = ["worse" if gap > 0 else "better"] * (abs(gap) > half_width)
        calls += [f"the same within {SAME:.0%}"] * (abs(gap) + half_width <= SAME * self.loss(REFERENCE))
        return ", but ".join(calls) or "open"

    def drift(self, strategy: str) -> Ratio:
        """Over the reference's. The passages are fixed, so only the seeds add to the interval: two equal rows add 0."""
        drifts = [np.array([[one.drift] * 2 for one in own], dtype=float) for own in self.compared.values()]
        return self._ratio(drifts, strategy)

    def time(self, strategy: str) -> Ratio:
        """A step's seconds over the reference's. The timed steps are the rows of one seed."""
        adapters = {run.strategy: run.adapter for run in self.runs}
        seconds = [np.array([self.seconds.get(adapters[name], [math.nan])]) for name in self.compared]
        return self._ratio(seconds, strategy)


def markdown(table: Table) -> str:
    first, finished = table.runs[0], sum(run in table.results for run in table.runs)
    lines = [f"## {table.stage}: {table.task}", ""]
    lines += [
        f"{Path(first.model).name}, {first.steps} steps of {first.batch_size} rows. {finished} of {len(table.runs)} "
        f"trials have run.{'' if table.is_complete else ' Make no claim before the rest have.'}",
        "",
    ]
    if table.diverged:
        lines += [f"Diverged: {', '.join(sorted(table.diverged))}.", ""]
    if REFERENCE in table.compared:
        rows = [_cells(table, strategy) for strategy in sorted(table.compared, key=table.loss)]
        lines += [f"| {' | '.join(cells)} |" for cells in (rows[0], ["---"] * len(rows[0]), *map(dict.values, rows))]
        lines += [""]
    return "\n".join(lines)


def _cells(table: Table, strategy: str) -> dict[str, str]:
    own, (gap, half_width) = table.compared[strategy], table.gap(strategy)
    ahead = [other for other in table.compared if np.subtract(*table.gap(strategy, other)) > 0]
    drifts = [one.drift for one in own if one.drift is not None] or [math.nan]
    is_other = strategy != REFERENCE
    return {
        "Strategy": strategy,
        "Rank": str(next(run.rank for run in table.runs if run.strategy == strategy)),
        "Trainable": f"{own[0].trainable:,}",
        "lr": f"{own[0].lr:g}" + " (at an end)" * own[0].at_edge,
        "Loss": f"{table.loss(strategy):.3f}",
        f"Less {REFERENCE}'s": f"{gap:+.3f} ({gap - half_width:+.3f} to {gap + half_width:+.3f})" * is_other,
        "Call": table.call(strategy) * is_other,
        "Worse than": ", ".join(ahead),
        "Drift": f"{fmean(drifts):.3f}",
        f"Drift over {REFERENCE}'s": str(table.drift(strategy)) * is_other,
    } | ({f"Time over {REFERENCE}'s": str(table.time(strategy)) * is_other} if table.seconds else {})


def draw(tables: list[Table], equal_rank: list[Table], path: Path) -> None:
    """A column for each task: gaps and drift at equal parameters, gaps at equal rank by size, and all by time."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter, LogLocator, NullLocator

    from lora_ffn.studies.plots import STYLE, style_of

    names = list(dict.fromkeys(run.strategy for run in tables[0].runs))
    with rc_context(STYLE):
        figure = Figure(figsize=(1 + 3.2 * len(tables), 10), layout="constrained")
        columns = figure.subplots(4, len(tables), squeeze=False).T
        for table, (gaps, drift, size, time) in zip(tables, columns, strict=True):
            for own in (table, *(other for other in equal_rank if other.task == table.task)):
                for name in own.compared:
                    style = style_of(names.index(name)) | {"capsize": 3, "linestyle": ""}
                    gap, half_width = (100 * value / own.loss(REFERENCE) for value in own.gap(name))
                    if own is table:
                        gaps.errorbar(gap, names.index(name), xerr=half_width, **style)
                        mean, low, high = own.drift(name)
                        drift.errorbar(mean, names.index(name), xerr=[[mean - low], [high - mean]], **style)
                    else:
                        style["markerfacecolor"] = "white"
                        size.errorbar(own.compared[name][0].trainable, gap, half_width, **style)
                    time.errorbar(own.time(name).mean, gap, half_width, **style)
            label = f"loss above {REFERENCE}'s, %"
            gaps.set(title=table.task, xlabel=label)
            drift.set(xlabel=f"drift, as a multiple of {REFERENCE}'s", xscale="log")
            drift.xaxis.set(major_locator=LogLocator(2), major_formatter="{x:g}", minor_locator=NullLocator())
            for by_name in (gaps, drift):
                by_name.set(ylim=(len(names) - 0.5, -0.5), yticks=range(len(names)), yticklabels=names)
            size.set(xlabel="trainable parameters", ylabel=label, xlim=(0, 1.1 * size.get_xlim()[1]))
            size.xaxis.set_major_formatter(EngFormatter())
            time.set(xlabel=f"seconds, as a multiple of {REFERENCE}'s", ylabel=label)
            for line, at in ((gaps.axvline, 0), (drift.axvline, 1), (size.axhline, 0), (time.axhline, 0)):
                line(at, color="grey", linewidth=1, zorder=0)
        figure.suptitle(f"{CONFIDENCE:.0%} intervals. Filled: equal parameters. Hollow: equal rank.")
        figure.savefig(path, dpi=110)
