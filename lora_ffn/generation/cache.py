"""A key-value cache for rows that share a prefix. The prefix is computed once and stored once.

The stock forward pass runs on the rows' new tokens, packed without padding. Only attention is replaced: each token
attends to the prefix and to its own row apart, and the two results are mixed by their softmax denominators.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, DynamicCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from lora_ffn.model.layout import layer_config

PADDING = -1  # the position of a slot that holds no token
_GROWTH = 64  # slots added at a time, so that a step writes one slot instead of copying the cache
_PASS_TOKENS = 4096
_PASS_SCORES = 2**25


class Unsupported(Exception):
    """The model does something in attention that `SharedCache` would not reproduce."""


def attention_windows(model: PreTrainedModel) -> list[int | None]:
    """Each layer's sliding window. Raises `Unsupported` if a layer keeps any state but its own keys and values."""
    config = model.config.get_text_config()
    layers = DynamicCache(config=model.config).layers
    if (
        not model.is_backend_compatible()
        or len(layers) != config.num_hidden_layers
        or any(type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer) for layer in layers)
        or getattr(config, "attention_chunk_size", None)
    ):
        raise Unsupported
    return [getattr(layer, "sliding_window", None) for layer in layers]


class SharedCache:
    """The keys and values of some rows, in float32. `prefix` is a cache of one row, which all of them continue."""

    def __init__(self, model: PreTrainedModel, rows: int, prefix: "SharedCache | None" = None) -> None:
        self.model = model
        self.prefix = prefix if prefix and prefix.length else None
        self.windows = attention_windows(model)
        self.positions = torch.empty(rows, 0, dtype=torch.long, device=model.device)
        self.stores: dict[int, list[Tensor]] = {}  # layer -> keys and values, [rows, kv heads, capacity, head size]
        self._layer = 0

    @property
    def length(self) -> int:
        return self.positions.shape[1]

    def rewind(self, length: int) -> None:
        self.positions = self.positions[:, :length]

    def drop(self, finished: Tensor) -> Tensor:
        """Removes rows by moving the last ones into their places. Returns the old index of each remaining row."""
        remaining = int((~finished).sum())
        holes = finished[:remaining].nonzero()[:, 0]
        movers = (~finished[remaining:]).nonzero()[:, 0] + remaining
        for stores in self.stores.values():
            for store in stores:
                store[holes] = store[movers]
            stores[:] = [store[:remaining] for store in stores]
        order = torch.arange(remaining, device=finished.device)
        order[holes] = movers
        self.positions = self.positions[order]
        return order

    def feed(self, ids: Tensor, positions: Tensor) -> Tensor:
        """Appends tokens [rows, n], padded on the left, and returns the logits after the last [rows, vocabulary]."""
        rows, count = ids.shape
        config = self.model.config.get_text_config()
        heads = layer_config(config, 0).num_attention_heads
        slots = self.length + count + (self.prefix.length if self.prefix else 0)
        step = max(1, min(_PASS_TOKENS, _PASS_SCORES // (heads * slots)) // rows)
        stock, config._attn_implementation = config._attn_implementation, "lora_ffn_shared_cache"
        try:
            for start in range(0, count, step):
                logits = self._pass(ids[:, start : start + step], positions[:, start : start + step])
        finally:
            config._attn_implementation = stock
        return logits

    def _pass(self, ids: Tensor, positions: Tensor) -> Tensor:
        self.positions = torch.cat([self.positions, positions], dim=1)
        self._new = positions
        self._real = (positions != PADDING).nonzero(as_tuple=True)
        self._layer = 0
        output = self.model(
            input_ids=ids[self._real][None],
            position_ids=positions[self._real][None],
            use_cache=False,
            logits_to_keep=(self._real[1] == ids.shape[1] - 1).nonzero()[:, 0],
            shared_cache=self,
        )
        if self._layer != len(self.windows):
            raise Unsupported
        return output.logits[0]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, window: int | None, softcap: float | None) -> Tensor:
        """The next layer's attention. Takes packed states [1, heads, tokens, size]; gives [1, tokens, heads, size]."""
        layer, self._layer = self._layer, self._layer + 1
        if layer >= len(self.windows) or window != self.windows[layer]:
            raise Unsupported
        self._store(layer, [self._unpack(key), self._unpack(value)])
        output, mass = self._read(layer, self._unpack(query), self._new, softcap)
        output, mass = output[self._real][None], mass[self._real][None]
        if self.prefix:
            shared, shared_mass = self.prefix._read(layer, query, self._new[self._real][None], softcap)
            output = torch.lerp(shared, output, torch.sigmoid(mass - shared_mass))
        return output

    def _unpack(self, packed: Tensor) -> Tensor:
        """[1, heads, tokens, size] -> [rows, heads, n, size]"""
        padded = packed.new_zeros(*self._new.shape, packed.shape[1], packed.shape[3])
        padded[self._real] = packed[0].transpose(0, 1)
        return padded.transpose(1, 2)

    def _store(self, layer: int, states: list[Tensor]) -> None:
        stores = self.stores.setdefault(layer, [state[:, :, :0] for state in states])
        for i, state in enumerate(states):
            if (missing := self.length - stores[i].shape[2]) > 0:
                stores[i] = nn.functional.pad(stores[i], (0, 0, 0, missing + _GROWTH)).contiguous()
            stores[i][:, :, self.length - state.shape[2] : self.length] = state

    def _read(self, layer: int, query: Tensor, positions: Tensor, softcap: float | None) -> tuple[Tensor, Tensor]:
        """softmax(QKᵀ)V over this cache alone [rows, n, heads, size], and the log of the softmax's denominator."""
        keys, values = (store[:, :, : self.length] for store in self.stores[layer])
        rows, heads, count, size = query.shape
        # Heads that share keys are stacked as extra queries, so the keys are not repeated.
        scores = query.reshape(rows, keys.shape[1], -1, size) @ keys.mT
        if softcap:
            scores.div_(softcap).tanh_().mul_(softcap)
        distance = positions[:, :, None] - self.positions[:, None, :]
        hidden = (distance < 0) | (self.positions == PADDING)[:, None, :]
        if window := self.windows[layer]:
            hidden |= distance >= window
        scores.view(rows, heads, count, -1).masked_fill_(hidden[:, None], torch.finfo(scores.dtype).min)
        top = scores.amax(-1, keepdim=True)
        total = scores.sub_(top).exp_().sum(-1, keepdim=True)
        output, mass = scores @ values / total, top + total.log()
        return output.view(rows, heads, count, -1).transpose(1, 2), mass.view(rows, heads, count, 1).transpose(1, 2)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    shared_cache: SharedCache | None = None,
    position_ids: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    # A mask or any other tensor (sinks, a position bias) would change the scores.
    extras = any(isinstance(other, Tensor) for other in (attention_mask, *others.values()))
    if shared_cache is None or extras or not getattr(module, "is_causal", True):
        raise Unsupported
    scaled = query.float() * (scaling or query.shape[-1] ** -0.5)
    output = shared_cache.attend(scaled, key.float(), value.float(), sliding_window, softcap)
    return output.to(query.dtype).contiguous(), None


AttentionInterface.register("lora_ffn_shared_cache", _attention)
