"""A study's picture: quality against size, differences from the best, and loss curves."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from lora_ffn.runs.log import headline
from lora_ffn.studies.results import StudyResult
from lora_ffn.studies.table import against_best

MOST_CURVE_POINTS = 200
MARKERS = "osD^vP"


@rc_context({"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False})
def draw_study(result: StudyResult, path: Path) -> None:
    figure = Figure(figsize=(13, 4.4), layout="constrained")
    quality, gaps, curves = figure.subplots(1, 3)
    variants = [variant for variant in result.variants if variant.scores]
    differences, handles = against_best(result), []
    shown = headline(variants[0].scored[0].log)
    for index, variant in enumerate(variants):
        style: dict[str, Any] = {"color": colormaps["tab10"](index % 10), "marker": MARKERS[index % len(MARKERS)]}
        by_seed = [trial.scores[result.metric] for trial in variant.scored]
        quality.plot([variant.trainable] * len(by_seed), by_seed, ".", color=style["color"], alpha=0.45)
        handles += quality.plot(variant.trainable, variant.scores[result.metric], markersize=9, linewidth=0, **style)

        gap = differences.get(variant.name)
        gaps.errorbar(gap.mean if gap else 0, index, xerr=gap.high - gap.mean if gap else None, capsize=4, **style)

        losses = np.mean(
            [[step.figures().get(shown, np.nan) for step in trial.log] for trial in variant.scored], axis=0
        )
        parts = np.array_split(np.arange(len(losses)), min(len(losses), MOST_CURVE_POINTS))
        curves.plot([p.mean() + 1 for p in parts], [losses[p].mean() for p in parts], color=style["color"])

    quality.set(title="Quality against size (dots are seeds)", xlabel="trainable parameters", ylabel=result.metric)
    quality.set_xlim(0, 1.1 * max(variant.trainable for variant in variants))
    quality.xaxis.set_major_formatter(EngFormatter())
    gaps.axvline(0, color="grey", linewidth=1)
    gaps.set(title=f"Against the best, {100 * result.confidence:g}% intervals", xlabel=f"difference in {result.metric}")
    gaps.set_yticks(range(len(variants)), [variant.name for variant in variants])
    gaps.set_ylim(len(variants) - 0.5, -0.5)
    curves.set(title=f"Training {shown}, mean over seeds", xlabel="step", ylabel=shown)
    curves.locator_params(axis="x", integer=True)
    for axes in (quality, gaps, curves):
        axes.grid(alpha=0.25)
    labels = [f"{variant.name}, lr {variant.lr:g}" for variant in variants]
    figure.legend(handles, labels, loc="outside lower center", ncols=min(5, len(variants)), frameon=False)
    figure.savefig(path, dpi=130)
