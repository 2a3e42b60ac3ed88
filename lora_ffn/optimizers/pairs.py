"""An adapter's trainable parameters, matrix by matrix."""

from dataclasses import dataclass

from peft.tuners.lora import LoraLayer
from torch import nn

from lora_ffn.model.layout import bare_model, find_layout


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
    parts: int = 1
    """2 where the halves of B's rows belong to a gate and an up that are stored as one matrix."""


def lora_pairs(model: nn.Module) -> dict[str, LoraPair]:
    """The pairs that are being trained, by the name of their layer."""
    dense = (matrix for matrix in find_layout(model).matrices if not matrix.experts)
    parts = {bare_model(model).get_submodule(matrix.path): len(matrix.roles) for matrix in dense}
    return {
        path: LoraPair(
            a.weight,
            layer.lora_B[name].weight,
            layer.scaling[name],
            layer,
            layer.lora_magnitude_vector[name].weight if name in layer.lora_magnitude_vector else None,
            parts.get(layer, 1),
        )
        for path, layer in model.named_modules()
        if isinstance(layer, LoraLayer)
        for name, a in layer.lora_A.items()
        if a.weight.requires_grad
    }
