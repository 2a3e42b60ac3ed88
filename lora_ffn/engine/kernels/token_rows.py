"""An embedding or a head with a few trainable rows. PEFT copies the whole matrix in each call, and its gradient too."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from lora_ffn.adapters.token_rows import token_layer
from lora_ffn.engine.kernels.projection import project


@lru_cache(maxsize=64)
def _lookup(ids: tuple[int, ...], size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    slots = torch.full((size,), -1)
    slots[list(ids)] = torch.arange(len(ids))
    return torch.tensor(ids, device=device), slots.to(device)


@dataclass(frozen=True)
class TokenRows:
    ids: tuple[int, ...]
    values: Tensor  # [ids, d_model]
    tokens: Tensor  # `ids` on the device
    slots: Tensor  # [vocabulary] each token's place in `values`, or -1

    @classmethod
    def of(cls, module: Any) -> "TokenRows | None":
        """Those that act in this embedding or head at present."""
        if not (layer := token_layer(module)) or layer.disable_adapters or layer.merged:
            return None
        if not (names := [name for name in layer.active_adapters if name in layer.trainable_tokens_delta]):
            return None
        [name] = names  # PEFT allows no more
        ids, values = tuple(layer.token_indices[name]), layer.trainable_tokens_delta[name]
        return cls(ids, values, *_lookup(ids, len(layer.base_layer.weight), values.device))

    def over(self, frozen: Tensor, tokens: Tensor | slice, factor: Any = 1) -> Tensor:
        """The `frozen` rows of these tokens, [..., d_model], with the trainable ones times `factor` in their places."""
        slots = self.slots[tokens]
        own = F.embedding(slots.clamp(min=0), self.values).to(frozen.dtype) * factor
        return own.where(slots[..., None] >= 0, frozen)


def frozen_part(module: Any) -> Any:
    return layer.base_layer if (layer := token_layer(module)) else module


def embed(module: Any, tokens: Tensor) -> Tensor:
    """Stands in for the forward pass of PEFT's wrapper around an embedding."""
    frozen = (base := frozen_part(module))(tokens)
    if not (rows := TokenRows.of(module)):
        return frozen
    scale = getattr(base, "embed_scale", 1)  # Gemma's
    found = rows.over(frozen, tokens, scale.to(frozen.dtype) if torch.is_tensor(scale) else scale)
    if base.padding_idx in rows.ids:  # torch gives that row no gradient
        return found.where(tokens[..., None] != base.padding_idx, found.detach())
    return found


def all_logits(head: Any, hidden: Tensor) -> Tensor:
    """In float32, of a frozen head with or without such rows."""
    logits = project(base := frozen_part(head), hidden).float()
    if rows := TokenRows.of(head):
        bias = None if base.bias is None else base.bias[rows.tokens].float()
        logits[..., rows.tokens] = F.linear(hidden.float(), rows.values.to(hidden.dtype).float(), bias)
    return logits
