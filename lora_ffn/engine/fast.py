"""The stock forward pass with its costly parts replaced, doing no more arithmetic than the gradient needs."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from lora_ffn.config.engine import EngineOptions
from lora_ffn.data.example import IGNORE, Example
from lora_ffn.engine.attention.blocks import without_cudnn
from lora_ffn.engine.attention.dispatch import IMPLEMENTATION, TreeAttention
from lora_ffn.engine.attention.rotation import float32_rotation
from lora_ffn.engine.attention.varlen import Chains
from lora_ffn.engine.base import Engine, Place
from lora_ffn.engine.batch import Group
from lora_ffn.engine.graphs import Graphs, padded_size
from lora_ffn.engine.int8_backward import float32_residual, int8_copies
from lora_ffn.engine.kernels.compiled import compiling
from lora_ffn.engine.kernels.ffn import fusable_activation, fused_ffn
from lora_ffn.engine.kernels.frozen import is_frozen_linear
from lora_ffn.engine.kernels.head import Labels, label_logprobs
from lora_ffn.engine.kernels.pointwise import fast_norm, fast_rotary
from lora_ffn.engine.kernels.projection import Projection, fixed_projection, project, recomputed
from lora_ffn.engine.kernels.token_rows import TokenRows, embed, frozen_part
from lora_ffn.engine.padding import padded_batches, padded_rows
from lora_ffn.engine.patching import Patch, patched
from lora_ffn.engine.trace import Trace
from lora_ffn.engine.transfer import upload
from lora_ffn.engine.tree import Tree, build_tree, micro_batches, tree_size
from lora_ffn.model.layout import Layout
from lora_ffn.model.load import fixed_rope_length

# A CPU's products gain little beyond this many float32 tokens a pass, or twice as many in 16 bits, while memory grows.
CPU_PASS_TOKENS = 1024
GRAPHED_WORK = 4e11  # tokens times a layer's weights. Beyond this a GPU is busy for longer than the launches take.


def mixes_only_by_attention(layout: Layout) -> bool:
    """Whether rows can share a tree. Convolutions and recurrences would carry one row into the next."""
    kinds = set(getattr(layout.config, "layer_types", None) or [])
    convolves = any(isinstance(module, nn.Conv1d) for layer in layout.layers for module in layer.modules())
    return kinds <= {"full_attention", "sliding_attention"} and not convolves


def fast_patches(model: Any, layout: Layout, trees: bool, *, fixed: bool = False) -> Iterator[Patch]:
    """The layers' arithmetic. That for `fixed` weights, as the sampler has them, records no gradient."""
    modules = [module for layer in layout.layers for module in layer.modules()]
    wrapped = {module.base_layer for module in modules if isinstance(module, LoraLayer)}
    for module in modules:
        if is_frozen_linear(getattr(module, "base_layer", module)):
            yield module, "forward", fixed_projection(module) if fixed else partial(project, module)
        elif isinstance(module, LoraLayer) and module not in wrapped:
            yield module, "forward", partial(recomputed, module)
        elif norm := fast_norm(module):
            yield module, "forward", norm
    if (embedding := model.get_input_embeddings()) is not frozen_part(embedding):
        yield embedding, "forward", partial(embed, embedding)
    for source in {sys.modules[type(module).__module__] for module in modules}:
        stock = getattr(source, "apply_rotary_pos_emb", None)
        if stock and (rotary := fast_rotary(stock)):
            yield source, "apply_rotary_pos_emb", rotary
    if trees:
        yield layout.config, "_attn_implementation_internal", IMPLEMENTATION
        yield from float32_rotation(model, layout)


class FastEngine(Engine):
    """With `trees` a pass is a prefix tree. Without, it is a padded batch through the stock attention."""

    name = "fast"

    def __init__(self, model: Any, options: EngineOptions, trace: Trace, trees: bool) -> None:
        super().__init__(model, options)
        self.trace, self.trees = trace, trees
        self.rope_length = fixed_rope_length(self.layout.config)
        self.head = model.get_output_embeddings()
        if not is_frozen_linear(frozen_part(self.head)):
            raise NotImplementedError("an output head that is not a frozen matrix")
        self.fused = [(ffn, name) for ffn in self.layout.ffns if (name := fusable_activation(ffn))]
        self.adapted = [module for module in model.modules() if isinstance(module, LoraLayer)]
        self.patches = self.arithmetic()
        self.copies: list[Patch] = []
        self.graphs: Graphs | None = None
        self.graphed_tokens = GRAPHED_WORK / sum(m.d_in.value * m.d_out.value for m in self.layout.matrices)
        self.graphed_tokens *= len(self.layout.layers)

    @property
    def description(self) -> str:
        parts = {
            "padded batches" if not self.trees else "no padding" if self.trace.dropout else "prefix tree": True,
            "fused FFN": bool(self.fused),
            "head on labels only": True,
            "int8 backward": self.options.int8_backward == "on",
            "compiled": self.options.compile == "on",
            "CUDA graphs": self.options.cuda_graphs == "on",
        }
        return f"fast ({', '.join(part for part, used in parts.items() if used)})"

    def arithmetic(self, *, fixed: bool = False) -> list[Patch]:
        """`fast_patches` under this engine's options."""
        widened = float32_residual(self.model, self.layout) if self.options.int8_backward == "on" else ()
        return [*fast_patches(self.model, self.layout, self.trees, fixed=fixed), *widened]

    def switch(self, **switches: str) -> None:
        """Change options. What was captured under the old ones is dropped."""
        self.options, self.graphs = self.options.replace(**switches), None
        if "int8_backward" in switches:
            self.patches, self.copies = self.arithmetic(), []
        if switches.get("int8_backward") == "on":
            self.copies += int8_copies(self.model, self.layout)

    def _release_spare_memory(self) -> str | None:
        for name, held in {"int8_backward": "the int8 copy of the weights", "cuda_graphs": "CUDA graphs"}.items():
            if getattr(self.options, name) == "on":
                self.switch(**{name: "off"})
                return held
        return None

    def _passes(self, groups: Sequence[Group], training: bool) -> list[list[Place]]:
        on_cpu = CPU_PASS_TOKENS * 4 // self.dtype.itemsize
        limit, share = min(self.options.micro_batch_tokens or on_cpu, self.shortage.pass_tokens), self._shares(training)
        preferred = on_cpu if self.device.type == "cpu" else sys.maxsize
        kept = min(limit, self.kept_tokens)
        alone: list[list[Place]] = []
        # Rows that need checkpointing have passes of their own, so that the others do not pay for it.
        by_limit: dict[int, list[list[Place]]] = {kept: [], limit: []}
        for index, group in enumerate(groups):
            places, longest = [(index, i) for i in range(len(group))], max(len(e.input_ids) for e in group)
            size = tree_size(group, share) if self.trees and group[1:] else len(group) * (longest - 1)
            if longest > self.rope_length:
                alone += [[place] for place in places]
            else:
                by_limit[kept if size <= kept else limit] += [[p] for p in places] if size > limit else [places]
        passes = []
        for most, units in by_limit.items():
            rows = [[groups[index][i] for index, i in unit] for unit in units]
            if self.trees:
                packed = micro_batches(rows, most, preferred, share)
            else:
                packed = padded_batches([[len(e.input_ids) - 1 for e in unit] for unit in rows], min(most, preferred))
            passes += [[place for unit in members for place in units[unit]] for members in packed]
        return passes + alone

    def _shares(self, training: bool) -> bool:
        """Examples that shared a token would also share its dropout mask."""
        return self.trees and not (training and self.trace.dropout)

    def _visits(self, rows: list[Example]) -> list[list[Place]]:
        return self._passes([[row] for row in rows], training=False) if self.trees else super()._visits(rows)

    def _visit(self, tree: Tree) -> None:
        with patched(self.patches):
            self._states(upload(tree.tokens[None], self.device), upload(tree.positions, self.device), tree)

    @contextmanager
    def _forward(self, examples: list[Example], training: bool) -> Iterator[Sequence[Tensor]]:
        if len(examples[0].input_ids) > self.rope_length:  # its last token counts towards the length that RoPE sees
            examples = [Example([*examples[0].input_ids, 0], [*examples[0].labels, IGNORE])]
        tree = build_tree(examples, self._shares(training))
        tokens, places = (tree.tokens[None], None) if self.trees else padded_rows(tree)
        labels = Labels.of(tree if places is None else replace(tree, sources=places[tree.sources]), self.device)
        graphed = self._graphed(tree)
        needed = {self.trace.last_ffn.path: labels.nodes} if self.trace.last_ffn and not graphed else {}
        ffns = [
            (ffn.module, "forward", partial(fused_ffn, ffn, activation, positions=needed.get(ffn.path)))
            for ffn, activation in self.fused
        ]
        compiles = compiling, "on", self.options.compile == "on"
        with patched([*self.patches, *self.copies, *ffns, compiles]), without_cudnn():
            if graphed:
                hidden = self._replay(*graphed, labels.nodes)
            else:
                states = self._states(upload(tokens, self.device), upload(tree.positions, self.device), tree)
                hidden = states.index_select(0, labels.nodes)
                del states
            head, rule = Projection.of(frozen_part(self.head)), self.trace.logit_rule.at(self.temperature)
            logprobs = label_logprobs(hidden, head, labels, rule, TokenRows.of(self.head))
            del hidden
            yield logprobs.split([example.label_count for example in examples])

    def _states(self, tokens: Tensor, positions: Tensor, tree: Tree | Chains) -> Tensor:
        """What the model gives its head, [tokens, d_model]."""
        inputs: dict[str, Any] = {"input_ids": tokens, "use_cache": False}
        if self.trees:
            # Without a mask, transformers reads the positions back from the device to look for packed rows.
            inputs |= {"position_ids": positions[None], "attention_mask": torch.ones_like(tokens, dtype=torch.bool)}
            inputs["tree_attention"] = TreeAttention(tree)
        found = []

        def head(states: Tensor) -> Tensor:
            found.append(states.flatten(0, -2))
            return states.new_zeros(1, 1, 1)

        with patched([(self.head, "forward", head)]):
            self.model(**inputs)
        return found.pop()

    def _graphed(self, tree: Tree) -> tuple[Tree, Chains] | None:
        """The padded tree and its chains, if a CUDA graph is to compute it."""
        size = padded_size(len(tree.tokens))
        wanted = self.options.cuda_graphs == "on" and torch.is_grad_enabled() and self._shares(training=True)
        if not wanted or size > min(self.graphed_tokens, self.kept_tokens) or tree.positions.max() >= self.rope_length:
            return None
        chains = Chains.of(tree := tree.padded(size), self.device, rounded=True)
        return (tree, chains) if chains else None

    def _replay(self, tree: Tree, chains: Chains, nodes: Tensor) -> Tensor:
        def layers(tokens: Tensor, positions: Tensor, keys: Tensor, query_edges: Tensor, key_edges: Tensor) -> Tensor:
            return self._states(tokens, positions, Chains(keys, query_edges, key_edges, chains.longest))

        self.poll()
        self.graphs = self.graphs or Graphs(self.model, self.trainable)
        inputs = upload(tree.tokens[None], self.device), upload(tree.positions, self.device), *chains[:3]
        adapters = ((m.disable_adapters, m.merged, *m.active_adapters, *m.scaling.values()) for m in self.adapted)
        with patched([(self, "poll", lambda: None)]):
            return self.graphs.states(layers, inputs, nodes, (chains.longest, *adapters))
