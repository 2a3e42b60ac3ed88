"""The picture of a run's losses, or of its rewards."""

from pathlib import Path

from matplotlib.figure import Figure

from lora_ffn.runs.log import Step, headline


def draw_curve(path: Path, log: list[Step], before: dict[str, float]) -> None:
    """`before` holds the held-out figures at the start."""
    name = headline(log)
    figure = Figure(figsize=(7, 4))
    figure.subplots_adjust(left=0.1, right=0.97, top=0.96, bottom=0.12)
    axes = figure.subplots()
    training = {s.step: s.figures()[name] for s in log if name in s.figures()}
    axes.plot(list(training), list(training.values()), ".-" if len(log) < 50 else "-", label="training")
    if name in before:
        held_out = {0: before[name]} | {s.step: s.held_out()[name] for s in log if s.eval_loss is not None}
        axes.plot(list(held_out), list(held_out.values()), "o--", label="held-out")
    axes.set(xlabel="step", ylabel=name)
    axes.locator_params(axis="x", integer=True)
    axes.grid(alpha=0.3)
    axes.legend(loc="upper right" if name == "loss" else "lower right")
    figure.savefig(path, dpi=110)
