"""A study's picture: quality against parameters, seconds and drift, and the training curves."""

from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.image import imread, imsave
from matplotlib.ticker import EngFormatter

from lora_ffn.runs.log import headline
from lora_ffn.studies.results import StudyResult, VariantResult
from lora_ffn.studies.table import against_best
from lora_ffn.studies.trials import Trial

MOST_CURVE_POINTS = 200
MARKERS = {"o": "●", "s": "■", "D": "◆", "^": "▲", "v": "▼", "P": "✚"}
PANELS = ("Quality against parameters", "Quality against seconds", "Quality against drift", "Training curves")
# In inches. The panels have fixed places, so that the page can cut them apart and stack them on a phone.
WIDTH, HEIGHT, LEGEND_ROW, DPI = 4.8, 3.6, 0.25, 150
LEGEND_COLUMNS = 4
STYLE: Any = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False, "grid.alpha": 0.25}


def style_of(index: int) -> dict[str, Any]:
    return {"color": to_hex(colormaps["tab10"](index % 10)), "marker": list(MARKERS)[index % len(MARKERS)]}


def drawn(result: StudyResult) -> list[tuple[VariantResult, dict[str, Any]]]:
    return [(variant, style_of(index)) for index, variant in enumerate(result.variants) if variant.scores]


@rc_context(STYLE)
def draw_study(result: StudyResult, path: Path) -> list[bytes]:
    """Also returns each of the `PANELS` as a PNG of its own."""
    variants, gaps = drawn(result), against_best(result)
    height = 2 * HEIGHT + LEGEND_ROW * (1 + np.ceil(len(variants) / LEGEND_COLUMNS))
    figure = Figure(figsize=(2 * WIDTH, height), dpi=DPI)
    places = [(row, column) for row in range(2) for column in range(2)]
    size, seconds, drift, curves = panels = [
        figure.add_axes((0.095 + column / 2, 1 - (row + 0.84) * HEIGHT / height, 0.385, 0.73 * HEIGHT / height))
        for row, column in places
    ]
    shown = headline(variants[0][0].scored[0].log)
    shared = min(len(variant.scored) for variant, _ in variants)  # a seed sets the rows of each step
    for variant, style in variants:
        gap = gaps.get(variant.name)
        reach = gap.high - gap.mean if gap and np.isfinite(gap.high) else None
        for axes, x in ((size, variant.trainable), (seconds, variant.train_seconds), (drift, variant.drift)):
            if x is not None:
                axes.errorbar(x, gap.mean if gap else 0, reach, capsize=4, markersize=7, linestyle="", **style)
        _draw_curve(curves, variant.scored[:shared], shown, style["color"])

    for axes, label in ((size, "trainable parameters"), (seconds, "seconds of training"), (drift, "drift, in nats")):
        axes.axhline(0, color="grey", linewidth=1, zorder=0)
        axes.set(xlabel=label, ylabel=f"{result.metric} less the best's", xlim=(0, 1.1 * axes.get_xlim()[1]))
        axes.locator_params(nbins=5)
    size.xaxis.set_major_formatter(EngFormatter())
    curves.set(xlabel="step", ylabel=shown)
    curves.locator_params(axis="x", integer=True, nbins=5)
    for axes, title in zip(panels, PANELS, strict=True):
        axes.set_title(title, y=1)
        axes.grid()
    names = [variant.name for variant, _ in variants]
    figure.legend([bars[0] for bars in size.containers], names, loc="lower center", ncols=LEGEND_COLUMNS, frameon=False)
    figure.savefig(path, dpi=DPI)

    pixels, tall, wide = imread(path), round(HEIGHT * DPI), round(WIDTH * DPI)
    return [_png(pixels[row * tall :, column * wide :][:tall, :wide]) for row, column in places]


def _draw_curve(axes: Axes, trials: list[Trial], figure: str, color: str) -> None:
    values = np.mean([[step.figures().get(figure, np.nan) for step in trial.log] for trial in trials], axis=0)
    parts = np.array_split(np.arange(len(values)), min(len(values), MOST_CURVE_POINTS))
    axes.plot([part.mean() + 1 for part in parts], [values[part].mean() for part in parts], color=color)


def _png(pixels: np.ndarray) -> bytes:
    imsave(buffer := BytesIO(), pixels, format="png")
    return buffer.getvalue()
