"""The stock forward pass with its costly parts replaced, doing no more arithmetic than the gradient needs."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from lora_ffn.config.engine import EngineOptions
from lora_ffn.data.example import IGNORE, Example
from lora_ffn.engine.attention.dispatch import IMPLEMENTATION, TreeAttention
from lora_ffn.engine.attention.rotation import float32_rotation
from lora_ffn.engine.base import Engine, Place
from lora_ffn.engine.batch import Group
from lora_ffn.engine.kernels.ffn import fused_ffn, is_fusable
from lora_ffn.engine.kernels.frozen import is_frozen_linear
from lora_ffn.engine.kernels.head import Labels, label_logprobs
from lora_ffn.engine.kernels.pointwise import fast_norm, fast_rotary
from lora_ffn.engine.kernels.projection import Projection, project
from lora_ffn.engine.patching import Patch, patched
from lora_ffn.engine.trace import Trace
from lora_ffn.engine.transfer import upload
from lora_ffn.engine.tree import Tree, build_tree, micro_batches, tree_size
from lora_ffn.model.layout import Layout
from lora_ffn.model.load import fixed_rope_length

# A CPU's products gain little beyond this many float32 tokens a pass, or twice as many in 16 bits, while memory grows.
CPU_PASS_TOKENS = 1024


def mixes_only_by_attention(layout: Layout) -> bool:
    """Whether rows can share a pass. Convolutions and recurrences would carry one row into the next."""
    kinds = set(getattr(layout.config, "layer_types", None) or [])
    convolves = any(isinstance(module, nn.Conv1d) for layer in layout.layers for module in layer.modules())
    return kinds <= {"full_attention", "sliding_attention"} and not convolves


def fast_patches(model: Any, layout: Layout, trees: bool) -> Iterator[Patch]:
    """The layers' arithmetic, which the sampler shares."""
    modules = [module for layer in layout.layers for module in layer.modules()]
    for module in modules:
        if is_frozen_linear(getattr(module, "base_layer", module)):
            yield module, "forward", partial(project, module)
        elif norm := fast_norm(module):
            yield module, "forward", norm
    for source in {sys.modules[type(module).__module__] for module in modules}:
        stock = getattr(source, "apply_rotary_pos_emb", None)
        if stock and (rotary := fast_rotary(stock)):
            yield source, "apply_rotary_pos_emb", rotary
    if trees:
        yield layout.config, "_attn_implementation_internal", IMPLEMENTATION
        yield from float32_rotation(model, layout)


class FastEngine(Engine):
    """With `trees` a pass is a prefix tree of many rows. Without, it is one row through the stock attention."""

    name = "fast"

    def __init__(self, model: Any, options: EngineOptions, trace: Trace, trees: bool) -> None:
        super().__init__(model, options)
        self.trace, self.trees = trace, trees
        self.rope_length = fixed_rope_length(self.layout.config)
        self.head = model.get_output_embeddings()
        if not is_frozen_linear(self.head):
            raise NotImplementedError("an output head that is not a frozen matrix")
        self.fused = [ffn for ffn in self.layout.ffns if is_fusable(ffn)]
        self.patches = list(fast_patches(model, self.layout, trees))
        rows = "a row at a time" if not trees else "no padding" if trace.dropout else "prefix tree"
        self.description = f"fast ({rows}, {'fused FFN, ' if self.fused else ''}head on labels only)"

    def _passes(self, groups: Sequence[Group], training: bool) -> list[list[Place]]:
        on_cpu = CPU_PASS_TOKENS * 4 // self.model.get_input_embeddings().weight.dtype.itemsize
        limit, share = self.options.micro_batch_tokens or on_cpu, self._shares(training)
        units: list[list[Place]] = []
        alone: list[list[Place]] = []
        for index, group in enumerate(groups):
            places = [(index, i) for i in range(len(group))]
            if not self.trees or any(len(example.input_ids) > self.rope_length for example in group):
                alone += [[place] for place in places]
            else:
                units += [[place] for place in places] if group[1:] and tree_size(group, share) > limit else [places]
        preferred = on_cpu if self.device.type == "cpu" else sys.maxsize
        packed = micro_batches([[groups[index][i] for index, i in unit] for unit in units], limit, preferred, share)
        return [[place for unit in members for place in units[unit]] for members in packed] + alone

    def _shares(self, training: bool) -> bool:
        """Examples that shared a token would also share its dropout mask."""
        return not (training and self.trace.dropout)

    def _inputs(self, tree: Tree) -> dict[str, Any]:
        inputs: dict[str, Any] = {"input_ids": upload(tree.tokens, self.device)[None]}
        if self.trees:
            inputs["position_ids"] = upload(tree.positions, self.device)[None]
            # Without a mask, transformers reads the positions back from the device to look for packed rows.
            inputs["attention_mask"] = inputs["input_ids"].new_ones(1, len(tree.tokens), dtype=bool)
            inputs["tree_attention"] = TreeAttention(tree)
        return inputs | {"use_cache": False}

    def _visit(self, tree: Tree) -> None:
        with patched(self.patches):
            self.model(**self._inputs(tree), logits_to_keep=1)

    @contextmanager
    def _forward(self, examples: list[Example], training: bool) -> Iterator[Sequence[Tensor]]:
        if len(examples[0].input_ids) > self.rope_length:  # its last token counts towards the length that RoPE sees
            examples = [Example([*examples[0].input_ids, 0], [*examples[0].labels, IGNORE])]
        tree = build_tree(examples, self._shares(training))
        labels = Labels.of(tree, self.device)
        results = []

        def head(states: Tensor) -> Tensor:
            hidden = states.squeeze(0).index_select(0, labels.nodes)
            rule = self.trace.logit_rule.at(self.temperature)
            results.append(label_logprobs(hidden, Projection.of(self.head), labels, rule))
            return states.new_zeros(1, 1, 1)

        needed = {self.trace.last_ffn.path: labels.nodes} if self.trace.last_ffn else {}
        ffns = [(ffn.module, "forward", partial(fused_ffn, ffn, positions=needed.get(ffn.path))) for ffn in self.fused]
        with patched([*self.patches, *ffns, (self.head, "forward", head)]):
            self.model(**self._inputs(tree))
            [logprobs] = results
            yield logprobs.split([example.label_count for example in examples])
