"""The picture of a run's losses."""

from pathlib import Path

from matplotlib.figure import Figure

from lora_ffn.runs.log import Step


def draw_curve(path: Path, log: list[Step], eval_loss_before: float | None) -> None:
    figure = Figure(figsize=(7, 4))
    figure.subplots_adjust(left=0.1, right=0.97, top=0.96, bottom=0.12)
    axes = figure.subplots()
    axes.plot([s.step for s in log], [s.loss for s in log], ".-" if len(log) < 50 else "-", label="training")
    if eval_loss_before is not None:
        held_out = {0: eval_loss_before} | {s.step: s.eval_loss for s in log if s.eval_loss is not None}
        axes.plot(list(held_out), list(held_out.values()), "o--", label="held-out")
    axes.set(xlabel="step", ylabel="loss")
    axes.locator_params(axis="x", integer=True)
    axes.grid(alpha=0.3)
    axes.legend(loc="upper right")
    figure.savefig(path, dpi=110)
