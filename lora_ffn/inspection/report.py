"""The table and the picture of `inspect`."""

from pathlib import Path

import torch
import torch.nn.functional as F
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from rich import box
from rich.table import Table

from lora_ffn.config.strategies import SYMBOLS
from lora_ffn.inspection.measure import Inspection

_SIGNALS = {"hidden": "the down matrix's input", "activation": "the activation function's output"}


def _titles(result: Inspection) -> dict[str, str]:
    return {
        "zero": "Exactly zero",
        "near_zero": f"Near zero (< {result.near_zero:g})",
        "never_fire": "Never fire",
        "top_mass": f"Mass in top {100 * result.top:g}%",
    }


def _updated(result: Inspection) -> dict[str, str]:
    return {role: f"{role} {name}" for role, name in SYMBOLS.items() if any(role in x.update for x in result.layers)}


def heading(result: Inspection) -> str:
    sides = "base → tuned" if result.layers[0].tuned else "base model"
    return (
        f"Activation: {result.activation}. Measured: {_SIGNALS[result.signal]}, "
        f"on {result.tokens:,} tokens of {result.rows:,} rows, {sides}."
    )


def activity_table(result: Inspection) -> Table:
    roles = _updated(result)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=0)
    headings = [title.replace(" (", "\n(") for title in _titles(result).values()]
    for title in ["Layer", *headings, *(f"ΔW/W\n{label}" for label in roles.values())]:
        table.add_column(title, justify="right", overflow="fold")
    for layer in result.layers:
        sides = [side for side in (layer.base, layer.tuned) if side]
        table.add_row(
            str(layer.layer),
            *(
                "→".join(format(getattr(side, name), "d" if name == "never_fire" else ".1%") for side in sides)
                for name in _titles(result)
            ),
            *(f"{layer.update[role]:.2%}" if role in layer.update else "" for role in roles),
        )
    return table


@rc_context({"axes.spines.top": False, "axes.spines.right": False, "axes.grid": True, "grid.alpha": 0.25})
def draw_activity(result: Inspection, path: Path) -> None:
    figure = Figure(figsize=(13, 7), layout="constrained")
    figure.suptitle(heading(result))
    curve, *panels, updates = figure.subplots(2, 3).flat
    _draw_curve(curve, result)
    layers = result.layers
    for axes, (name, title) in zip(panels, _titles(result).items(), strict=True):
        for side, style in [("base", "o--C7"), ("tuned", ".-C0")][: 2 if layers[0].tuned else 1]:
            values = [getattr(getattr(layer, side), name) for layer in layers]
            axes.plot([layer.layer for layer in layers], values, style, label=side, clip_on=False)
        _by_layer(axes, title, is_share=name != "never_fire")

    for index, (role, label) in enumerate(_updated(result).items(), 1):
        adapted = [layer for layer in layers if role in layer.update]
        updates.plot([x.layer for x in adapted], [x.update[role] for x in adapted], f".-C{index}", label=label)
    if updates.lines:
        _by_layer(updates, "Update against weight, ‖ΔW‖ / ‖W‖", is_share=True)
    else:
        updates.set_axis_off()
    figure.savefig(path, format="png", dpi=110)


def _by_layer(axes: Axes, title: str, is_share: bool) -> None:
    axes.set(title=title, xlabel="layer")
    axes.set_ylim(0, max(1.1 * axes.dataLim.y1, 0.001 if is_share else 1))
    axes.locator_params(axis="x" if is_share else "both", integer=True)
    if is_share:
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    else:
        axes.set_ylabel("neurons")
    axes.legend()


def _draw_curve(axes: Axes, result: Inspection) -> None:
    x, y = torch.tensor(result.curve).T
    axes.plot(x, y, color="C0", linewidth=7, alpha=0.3, label=f"in use: {result.activation}")
    for name, function, style in (("ReLU", F.relu, ":k"), ("GELU", F.gelu, "--C1"), ("SiLU", F.silu, "-C2")):
        axes.plot(x, function(x), style, linewidth=1.2, label=name)
    axes.set(title="Activation function", xlabel="x")
    axes.legend()
