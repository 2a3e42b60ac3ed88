"""An adapter's trainable parameters, matrix by matrix."""

from dataclasses import dataclass

from peft.tuners.lora import LoraLayer
from torch import nn


@dataclass(frozen=True)
class LoraPair:
    """The update scale · B A of one frozen matrix, with A [rank, in] and B [out, rank]."""

    a: nn.Parameter
    b: nn.Parameter
    scale: float
    layer: nn.Module
    """PEFT's, whose call gives the frozen matrix's output plus the update."""
    magnitude: nn.Parameter | None = None
    """DoRA's."""


def lora_pairs(model: nn.Module) -> dict[str, LoraPair]:
    """The pairs that are being trained, by the name of their layer."""
    return {
        path: LoraPair(
            a.weight,
            layer.lora_B[name].weight,
            layer.scaling[name],
            layer,
            layer.lora_magnitude_vector[name].weight if name in layer.lora_magnitude_vector else None,
        )
        for path, layer in model.named_modules()
        if isinstance(layer, LoraLayer)
        for name, a in layer.lora_A.items()
        if a.weight.requires_grad
    }
