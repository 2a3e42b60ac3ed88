"""A key-value cache for rows that share a prefix. The prefix is computed once and stored once.

The stock forward pass runs on the rows' new tokens, packed without padding. Only attention is replaced: a token's
scores for the prefix and for its own row go through one softmax. All indices and masks are made on the host, once a
pass, so nothing here waits for the device.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, DynamicCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from lora_ffn.engine.kernels.matmul import compute_dtype, float32_bmm
from lora_ffn.engine.kernels.softcap import soft_cap_
from lora_ffn.engine.patching import patched
from lora_ffn.engine.transfer import additive_mask, upload

_IMPLEMENTATION = "lora_ffn_shared_cache"
_GROWTH = 64  # slots added at a time, so that a step writes one slot instead of copying the cache
_ALIGNMENT = 16  # slots are read in multiples of this, which suits the kernels and keeps their shapes few
_PADDING = 128  # the most padded queries in a block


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


@dataclass(frozen=True)
class Span:
    """A row's new tokens. Of the `start` tokens before them, the first `shared` are the prefix's."""

    tokens: Sequence[int]
    start: int
    shared: int = 0
    guessed: int = 0
    """How many of the last tokens are guesses. The logits before each of them are wanted too."""

    @property
    def slots(self) -> int:
        """How many tokens the row holds of its own afterwards."""
        return self.start + len(self.tokens) - self.shared


def _round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


class SharedCache:
    """The keys and values of some rows. `prefix` is a cache of one row, of which each of them continues a part."""

    def __init__(self, model: PreTrainedModel, windows: list[int | None], prefix: "SharedCache | None" = None) -> None:
        self.model, self.windows, self.prefix, self.device = model, windows, prefix, model.device
        self.stores: dict[int, list[Tensor]] = {}  # layer -> keys and values, [rows, kv heads, slots, head size]
        self.rows = self.slots = 0

    def feed(self, spans: list[Span], sources: Sequence[int | None] = ()) -> Tensor:
        """The logits before each guess and after each span, in order. Row i gets span i; long spans should come last.

        Row i continues what row `sources[i]` held before. Several may continue one, and all other rows are forgotten.
        """
        rows, slots = 1 << (len(spans) - 1).bit_length(), _round_up(max(span.slots for span in spans), _GROWTH)
        moves = [(row, source) for row, source in enumerate(sources) if source not in (None, row)]
        if rows > self.rows or slots > self.slots:
            self._resize(max(rows, *(source + 1 for _, source in moves)) if moves else rows, slots)
        if moves:
            targets, origins = upload(np.array(moves).T.copy(), self.device)
            for store in (store for pair in self.stores.values() for store in pair):
                store.index_copy_(0, targets, store.index_select(0, origins))
        step = _Pass(self, spans)
        with patched([(self.model.config.get_text_config(), "_attn_implementation_internal", _IMPLEMENTATION)]):
            output = self.model(**step.inputs, use_cache=False, shared_cache=step)
        if step.layer != len(self.windows):
            raise Unsupported
        return output.logits[0]

    def write(self, layer: int, rows: Tensor, slots: Tensor, key: Tensor, value: Tensor) -> None:
        """`key` and `value` are [tokens, kv heads, head size]."""
        if layer not in self.stores:
            # A CPU gives float32 scores only from float32 keys, and would widen them again at every step.
            dtypes = torch.float32 if key.is_cpu else key.dtype, compute_dtype(value.dtype, self.device)
            self.stores[layer] = [
                x.new_zeros(self.rows, x.shape[1], self.slots, x.shape[2], dtype=dtype)
                for x, dtype in zip((key, value), dtypes, strict=True)
            ]
        for store, states in zip(self.stores[layer], (key, value), strict=True):
            store[rows, :, slots] = states.to(store.dtype)

    def _resize(self, rows: int, slots: int) -> None:
        """One side may shrink as the other grows, so that many short rows and one long one never multiply."""
        for pair in self.stores.values():
            pair[:] = [nn.functional.pad(x, (0, 0, 0, slots - self.slots, 0, 0, 0, rows - self.rows)) for x in pair]
        self.rows, self.slots = rows, slots


class _Block:
    """Neighbouring rows whose queries are padded to one count, by repeating each row's last."""

    def __init__(self, spans: list[Span], first_row: int, first_token: int, cache: SharedCache) -> None:
        counts, starts, shared = np.array([(len(span.tokens), span.start, span.shared) for span in spans]).T
        steps = np.arange(counts.max())
        offsets = np.minimum(steps, counts[:, None] - 1)
        self.rows, self.tokens = (
            slice(first_row, first_row + len(spans)),
            slice(first_token, first_token + counts.sum()),
        )
        self.shared = _round_up(int(shared.max()), _ALIGNMENT)
        self.own = _round_up(max(span.slots for span in spans), _ALIGNMENT)
        self.pad = self.unpad = None
        if counts.min() < counts.max():
            self.pad = upload(((counts.cumsum() - counts)[:, None] + offsets).ravel(), cache.device)
            self.unpad = upload(np.flatnonzero(steps < counts[:, None]), cache.device)
        in_prefix = np.arange(self.shared)
        never = np.iinfo(np.int32).max
        keys = np.hstack(
            [np.where(in_prefix < shared[:, None], in_prefix, never), shared[:, None] + np.arange(self.own)]
        )
        distance = (starts[:, None] + offsets)[:, None, :, None, None] - keys[:, None, None, None, :]
        like = torch.empty(0, dtype=torch.float32, device=cache.device)
        self.masks = {w: additive_mask((distance < 0) | (distance >= (w or never)), like) for w in set(cache.windows)}

    def attend(
        self, query: Tensor, own: list[Tensor], prefix: list[Tensor], mask: Tensor, scale: float, softcap: float | None
    ) -> Tensor:
        """softmax(QKᵀ)V for these rows' part of `query`. In and out: [tokens, heads, head size]."""
        query = query[self.tokens] if self.pad is None else query[self.tokens].index_select(0, self.pad)
        keys, values = (store[self.rows, :, : self.own].flatten(0, 1) for store in own)
        rows, groups, heads = len(mask), own[0].shape[1], query.shape[1]
        # Heads that share keys are stacked as queries, so the keys are not repeated: [rows, groups, queries, size]
        query = query.unflatten(0, (rows, -1)).unflatten(2, (groups, -1)).transpose(1, 2).flatten(2, 3)
        scores = float32_bmm(query.flatten(0, 1).to(keys.dtype), keys.mT).unflatten(0, (rows, groups))
        if self.shared:
            shared_keys, shared_values = (store[0, :, : self.shared] for store in prefix)
            scores = torch.cat([_by_row(float32_bmm(_by_group(query), shared_keys.mT), rows), scores], dim=-1)
        if softcap:
            scores, scale = soft_cap_(scores.mul_(scale), softcap), 1
        scores = torch.add(mask, scores.unflatten(2, (mask.shape[2], -1)), alpha=scale).flatten(2, 3)
        weights = scores.softmax(-1).to(values.dtype)
        output = torch.bmm(weights[..., self.shared :].flatten(0, 1), values).unflatten(0, (rows, groups))
        if self.shared:
            output += _by_row(torch.bmm(_by_group(weights[..., : self.shared]), shared_values), rows)
        output = output.unflatten(2, (mask.shape[2], -1)).transpose(1, 2).reshape(-1, heads, output.shape[-1])
        return output if self.unpad is None else output.index_select(0, self.unpad)


def _by_group(x: Tensor) -> Tensor:
    """[rows, groups, n, size] -> [groups, rows · n, size]"""
    return x.transpose(0, 1).flatten(1, 2)


def _by_row(x: Tensor, rows: int) -> Tensor:
    return x.unflatten(1, (rows, -1)).transpose(0, 1)


def _blocks(spans: list[Span], cache: SharedCache) -> Iterator[_Block]:
    first = done = tokens = widest = 0
    for row, span in enumerate(spans):
        widest = max(widest, len(span.tokens))
        if (row - first) * widest - tokens > _PADDING:
            yield _Block(spans[first:row], first, done, cache)
            first, done, tokens, widest = row, done + tokens, 0, len(span.tokens)
        tokens += len(span.tokens)
    yield _Block(spans[first:], first, done, cache)


class _Pass:
    """One forward pass, laid out once for all the layers."""

    def __init__(self, cache: SharedCache, spans: list[Span]) -> None:
        self.cache, self.layer = cache, 0
        tokens = [
            (token, position, row, position - span.shared)
            for row, span in enumerate(spans)
            for position, token in enumerate(span.tokens, span.start)
        ]
        ids, positions, self.rows, self.slots = upload(np.array(tokens).T.copy(), cache.device)
        ends = zip(spans, accumulate(len(span.tokens) for span in spans), strict=True)
        last = upload(np.array([i for span, end in ends for i in range(end - 1 - span.guessed, end)]), cache.device)
        self.inputs = {"input_ids": ids[None], "position_ids": positions[None], "logits_to_keep": last}
        self.blocks = list(_blocks(spans, cache))

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, softcap: float | None
    ) -> Tensor:
        """The next layer's attention. In and out: [tokens, heads, head size]."""
        cache, layer, self.layer = self.cache, self.layer, self.layer + 1
        if layer >= len(cache.windows) or window != cache.windows[layer]:
            raise Unsupported
        cache.write(layer, self.rows, self.slots, key, value)
        own, prefix = cache.stores[layer], cache.prefix.stores.get(layer, []) if cache.prefix else []
        parts = [block.attend(query, own, prefix, block.masks[window], scale, softcap) for block in self.blocks]
        return torch.cat(parts) if parts[1:] else parts[0]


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
    shared_cache: _Pass | None = None,
    position_ids: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    # A mask or any other tensor (sinks, a position bias) would change the scores.
    extras = any(isinstance(other, Tensor) for other in (attention_mask, *others.values()))
    if shared_cache is None or extras or not getattr(module, "is_causal", True):
        raise Unsupported
    query, key, value = (x[0].transpose(0, 1) for x in (query, key, value))
    output = shared_cache.attend(query, key, value, scaling or query.shape[-1] ** -0.5, sliding_window, softcap)
    return output.to(value.dtype).contiguous()[None], None


AttentionInterface.register(_IMPLEMENTATION, _attention)
