"""Backward products through int8 copies of the frozen matrices, and the accuracy that pays for them.

Eight bits add a few percent of noise to the gradient. A float32 residual stream takes about as much away.
"""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from lora_ffn.engine.kernels.frozen import INT8_COPY, Dense, frozen_weight, is_frozen_linear
from lora_ffn.engine.kernels.int8 import ALIGNMENT, Int8Matrix
from lora_ffn.engine.kernels.pointwise import fast_norm
from lora_ffn.engine.patching import Patch
from lora_ffn.model.layout import Layout, bare_model

# A few directions dominate their weights but hardly occur in their gradients, which doubles their error.
_LEFT_OUT = ("q_proj", "k_proj")


def copied_layers(model: Any, layout: Layout) -> list[Any]:
    paths = (matrix.path for matrix in layout.matrices if not matrix.experts and not matrix.path.endswith(_LEFT_OUT))
    layers = (getattr(layer, "base_layer", layer) for layer in map(bare_model(model).get_submodule, paths))
    dense = (layer for layer in layers if is_frozen_linear(layer) and isinstance(frozen_weight(layer), Dense))
    return [layer for layer in dense if not any(width % ALIGNMENT for width in layer.weight.shape)]


def int8_copies(model: Any, layout: Layout) -> Iterator[Patch]:
    for layer in copied_layers(model, layout):
        yield layer, INT8_COPY, Int8Matrix.of(frozen_weight(layer).dense(layer.weight.dtype).detach())


def float32_residual(model: Any, layout: Layout) -> Iterator[Patch]:
    """Where every block reads the stream through an RMSNorm, the stream is widened and the norms narrow it again."""
    dtype = model.get_input_embeddings().weight.dtype
    norms = {module: norm for module in model.modules() if (norm := fast_norm(module, dtype))}
    if all(getattr(layer, "input_layernorm", None) in norms for layer in layout.layers):
        yield from ((module, "forward", norm) for module, norm in norms.items())
        yield layout.layers[0], "_forward_pre_hooks", {-1: _widened} | layout.layers[0]._forward_pre_hooks


def _widened(layer: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return arguments[0].float(), *arguments[1:]
