"""Measure a model's feed-forward blocks on some rows, with its adapter and without."""

import random
from dataclasses import dataclass, field
from pathlib import Path

import torch
from peft import PeftModel

from lora_ffn.config.inspect import InspectConfig
from lora_ffn.inspection.neurons import Activity, measure_activity, update_sizes
from lora_ffn.loading.arguments import Given
from lora_ffn.loading.rows import read_rows
from lora_ffn.loading.target import Target, open_target
from lora_ffn.model.layout import find_layout


@dataclass(frozen=True)
class LayerFigures:
    layer: int
    path: str
    """A layer has several blocks where a shared expert stands beside a mixture."""
    neurons: int
    base: Activity
    tuned: Activity | None
    update: dict[str, float]
    """‖ΔW‖ / ‖W‖ for each adapted matrix of the block: gate, up and down."""


@dataclass(frozen=True)
class Inspection:
    activation: str
    signal: str
    near_zero: float
    top: float
    rows: int
    tokens: int
    layers: list[LayerFigures]
    curve: list[tuple[float, float]] = field(repr=False)
    """(x, act(x)) of the model's own activation function."""
    picture: Path | None = None


def measure(target: Target, config: InspectConfig, given: Given) -> Inspection:
    corpus, _ = read_rows(target, config, given.rows)
    drawn = random.Random(config.seed).sample(range(len(corpus)), min(config.limit, len(corpus)))
    examples = [example for row in drawn for example in corpus[row]]

    with open_target(target, given.model) as loaded, torch.no_grad():
        layout = find_layout(loaded.model)
        with loaded.base():
            base = measure_activity(loaded.model, examples, config)
        tuned = measure_activity(loaded.model, examples, config) if isinstance(loaded.model, PeftModel) else None
        layers = [
            LayerFigures(
                ffn.layer,
                ffn.path,
                ffn.experts * ffn.d_ff,
                base[index],
                tuned[index] if tuned else None,
                update_sizes(loaded.model, ffn),
            )
            for index, ffn in enumerate(layout.ffns)
        ]
        x = torch.arange(-40, 31, device=loaded.model.device) / 10
        curve = list(zip(x.tolist(), layout.ffns[0].act(x.clone()).tolist(), strict=True))
    tokens = sum(len(example.input_ids) for example in examples)
    return Inspection(layout.activation, config.signal, config.near_zero, config.top, len(drawn), tokens, layers, curve)
