"""The bytes that a pass holds beside the weights. tests/engine/test_shapes.py checks them at real models' shapes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from peft.tuners.lora import LoraLayer

from lora_ffn.engine.attention.dispatch import fuses_row, has_fused_kernel
from lora_ffn.engine.attention.stacked import KEPT_SCORES
from lora_ffn.engine.kernels.head import slice_width
from lora_ffn.model.layout import Layout, attention_widths, bare_model, layer_config
from lora_ffn.model.matrices import Matrix

SLACK = 1.1  # what the allocator holds beyond the live tensors
DELTA_RULE_COPIES = 22  # of the values, in float32, that transformers' own linear attention keeps


@dataclass(frozen=True)
class Activations:
    """Of a model with adapters on `targets`."""

    layout: Layout
    targets: Sequence[Matrix]
    dtype: torch.dtype
    device: torch.device
    dora: bool = False
    dropout: bool = False
    plain: bool = False
    """With the plain engine, where autograd keeps every intermediate."""
    one_row: bool = False
    """A pass is a single row, not any tree of so many tokens."""

    @classmethod
    def of(cls, model: Any, layout: Layout, plain: bool) -> "Activations":
        adapted = {name: m for name, m in bare_model(model).named_modules() if isinstance(m, LoraLayer)}
        targets = [m for m in layout.matrices if (m.path.rpartition(".")[0] if m.experts else m.path) in adapted]
        dora = any(any(m.use_dora.values()) for m in adapted.values())
        dropout = any(getattr(own, "p", 0) for m in adapted.values() for own in m.lora_dropout.values())
        weight = model.get_input_embeddings().weight
        return cls(layout, targets, weight.dtype, weight.device, dora, dropout, plain)

    def peak(self, tokens: int, checkpointing: bool) -> int:
        """What the layers keep for the backward pass, plus the larger of one layer's and the head's working space."""
        config, size, count = self.layout.config, self.dtype.itemsize, len(self.layout.layers)
        scores = self._scores(tokens)
        layers = [(2 if self.plain else 1) * (tokens * own + scores) for own in self._kept]
        states = tokens * config.hidden_size * size
        sliced = 2 * size * min(slice_width(self.device, tokens), config.vocab_size) + 16 * config.hidden_size
        head = tokens * (14 * config.vocab_size if self.plain else sliced)
        widths = (self._routed(ffn.experts) * (3 * ffn.d_ff + 3 * ffn.d_model) for ffn in self.layout.ffns)
        stacks = [size * m.experts * m.d_in.value * m.stored_rows for m in self.targets if m.experts]
        working = tokens * size * max(widths) + 2 * max(stacks, default=0)  # PEFT forms B A, and then W + B A
        if checkpointing:
            return int(SLACK * (count * states + max(head, working + max(layers))))
        return int(SLACK * (sum(layers) + max(head, working) + (sum(stacks) if self.plain else 0)))

    def _scores(self, tokens: int) -> int:
        """The bytes that a layer keeps of its attention weights, or of the output that a fused kernel keeps instead."""
        if has_fused_kernel(self.device):
            return 0
        config, (d_q, _) = layer_config(self.layout.config, 0), attention_widths(self.layout.config, 0)
        heads, whole = config.num_attention_heads, (getattr(config, "sliding_window", None) or tokens) >= tokens
        plain = not any(getattr(config, name, None) for name in ("attention_dropout", "attn_pdrop", "v_head_dim"))
        if self.one_row and whole and plain and fuses_row(tokens, d_q // heads, self.dtype, self.device):
            return self.dtype.itemsize * tokens * d_q
        keys = min(tokens, tokens // 2 + 192)  # what a query sees on average, and the padding of its stack
        return self.dtype.itemsize * heads * min(KEPT_SCORES, tokens * keys)

    @cached_property
    def _kept(self) -> list[int]:
        """The bytes that each layer keeps of each token."""
        return [self._attention(layer) + self._beside_attention(layer) for layer in range(len(self.layout.layers))]

    def _routed(self, experts: int) -> int:
        return getattr(self.layout.config, "num_experts_per_tok", 1) if experts > 1 else 1

    def _attention(self, layer: int) -> int:
        config, size = layer_config(self.layout.config, layer), self.dtype.itemsize
        d_q, d_kv = attention_widths(self.layout.config, layer)
        names = [name for name, _ in self.layout.layers[layer].named_modules()]
        if "linear_attn" in names and hasattr(config, "linear_value_head_dim"):
            return 4 * DELTA_RULE_COPIES * config.linear_num_value_heads * config.linear_value_head_dim
        normed = d_q + d_kv if any(name.endswith("q_norm") for name in names) else 0
        return size * (d_q + 2 * d_kv + normed + (d_q if has_fused_kernel(self.device) else 0))  # the last: its output

    def _beside_attention(self, layer: int) -> int:
        targets = [matrix for matrix in self.targets if matrix.layer == layer]
        # A GPU's norm keeps its input beside the output that adapters keep.
        norms = 2 if self.device.type == "cpu" else 3 + any("attention" in matrix.roles for matrix in targets)
        values = norms * self.layout.config.hidden_size
        for ffn in (ffn for ffn in self.layout.ffns if ffn.layer == layer):
            if ffn.kind in ("gated", "fused") and not (self.dora and self.dropout):
                values += self._routed(ffn.experts) * 2 * ffn.d_ff
            elif ffn.kind != "experts":
                whole = ffn.kind == "classic" or any("down" in matrix.roles for matrix in targets)
                values += self._routed(ffn.experts) * (3 + whole) * ffn.d_ff
            elif not any(matrix.experts for matrix in targets):  # adapted ones are recomputed
                values += self._routed(ffn.experts) * (4 * ffn.d_ff + 2 * ffn.d_model)
        if self.dora:  # it keeps each output, as the FFN does anyway with gate's and up's
            values += sum(matrix.rows for matrix in targets if not {"gate", "up"} & set(matrix.roles))
        masks = sum(matrix.d_in.value for matrix in targets) if self.dropout else 0
        return values * self.dtype.itemsize + masks
