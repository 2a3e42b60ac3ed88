"""The tables and the picture of strategies.py, by the rules of its plan."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from statistics import fmean

import numpy as np
from strategy_results import Outcome, Results, Run

from lora_ffn.studies.statistics import Differences

REFERENCE = "gate_up"
CONFIDENCE = 0.95
SAME = 0.02  # of the reference's loss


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

    @cached_property
    def _intervals(self) -> tuple[np.ndarray, np.ndarray]:
        found = Differences.of([np.array([one.rows for one in own]) / 1000 for own in self.compared.values()])
        return found.mean, found.half_widths(CONFIDENCE)

    def gap(self, strategy: str, other: str = REFERENCE) -> tuple[float, float]:
        """Its loss less the other's, and the half-width of that."""
        pair = tuple(map(list(self.compared).index, (strategy, other)))
        return float(self._intervals[0][pair]), float(self._intervals[1][pair])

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

    def time(self, strategy: str) -> np.ndarray:
        """Its seconds over the reference's: the least, the median and the greatest of the timed steps."""
        adapters = {run.strategy: run.adapter for run in self.runs}
        own, other = (self.seconds.get(adapters[name], [math.nan]) for name in (strategy, REFERENCE))
        return np.quantile(np.divide(own, other), [0, 0.5, 1])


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
        "Drift (range)": f"{fmean(drifts):.3f} ({min(drifts):.3f} to {max(drifts):.3f})",
    } | (
        {"Time (range)": "{1:.2f}x ({0:.2f} to {2:.2f})".format(*table.time(strategy)) * is_other}
        if table.seconds
        else {}
    )


def draw(tables: list[Table], equal_rank: list[Table], path: Path) -> None:
    """A column for each task: the gaps at equal parameters, those at equal rank against size, and all against time."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    from lora_ffn.studies.plots import STYLE, style_of

    names = list(dict.fromkeys(run.strategy for run in tables[0].runs))
    with rc_context(STYLE):
        figure = Figure(figsize=(1 + 3.6 * len(tables), 9), layout="constrained")
        for table, (gaps, size, time) in zip(tables, figure.subplots(3, len(tables), squeeze=False).T, strict=True):
            for own in (table, *(other for other in equal_rank if other.task == table.task)):
                for name in own.compared:
                    style = style_of(names.index(name)) | {"capsize": 3, "linestyle": ""}
                    gap, half_width = (100 * value / own.loss(REFERENCE) for value in own.gap(name))
                    if own is table:
                        gaps.errorbar(gap, names.index(name), xerr=half_width, **style)
                    else:
                        style["markerfacecolor"] = "white"
                        size.errorbar(own.compared[name][0].trainable, gap, half_width, **style)
                    time.errorbar(own.time(name)[1], gap, half_width, **style)
            label = f"loss above {REFERENCE}'s, %"
            gaps.set(title=table.task, xlabel=label, ylim=(len(names) - 0.5, -0.5))
            gaps.set_yticks(range(len(names)), names)
            size.set(xlabel="trainable parameters", ylabel=label, xlim=(0, 1.1 * size.get_xlim()[1]))
            size.xaxis.set_major_formatter(EngFormatter())
            time.set(xlabel=f"seconds, as a multiple of {REFERENCE}'s", ylabel=label)
            for line in (gaps.axvline, size.axhline, time.axhline):
                line(0, color="grey", linewidth=1, zorder=0)
        figure.suptitle(f"{CONFIDENCE:.0%} intervals. Filled: equal parameters. Hollow: equal rank.")
        figure.savefig(path, dpi=110)
