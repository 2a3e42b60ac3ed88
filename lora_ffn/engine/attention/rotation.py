"""Queries and keys in float32 from their bias through RoPE, in the families that give them a bias.

Qwen2's key biases reach the hundreds, where 16 bits would round away the differences between keys. Tree attention
narrows them again once it has taken off their mean.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from lora_ffn.engine.kernels.projection import Projection, is_projection, project
from lora_ffn.engine.patching import Patch
from lora_ffn.model.layout import Layout


def float32_rotation(model: nn.Module, layout: Layout) -> Iterator[Patch]:
    rotaries = [module for module in model.modules() if type(module).__name__.endswith("RotaryEmbedding")]
    owners: list[Any] = [module for layer in layout.layers for module in layer.modules() if hasattr(module, "k_proj")]
    biased = [owner for owner in owners if getattr(owner.k_proj, "bias", None) is not None and hasattr(owner, "q_proj")]
    if rotaries and biased:
        yield from ((module, "forward", partial(_angles, module.forward)) for module in rotaries)
        yield from ((m, "forward", partial(_project, m)) for owner in biased for m in (owner.q_proj, owner.k_proj))


def _angles(rotary: Callable[..., Any], x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """A rotary embedding takes only its dtype and device from `x`."""
    return rotary(x[..., :0].float(), *args, **kwargs)


def _project(module: Any, x: Tensor) -> Tensor:
    if not is_projection(module) or module.bias is None:
        return project(module, x).float()
    return replace(Projection.of(module), bias=None)(x) + module.bias.float()
