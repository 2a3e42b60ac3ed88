"""Measure what goes into each adapted matrix and what comes out, on a few training rows."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lora_ffn.data.chat.tokens import shared_length
from lora_ffn.data.example import Example
from lora_ffn.engine.base import Engine
from lora_ffn.engine.patching import patched
from lora_ffn.engine.tree import Tree, tree_size
from lora_ffn.model.hardware import seeded
from lora_ffn.optimizers.whitening import Whitening, usual_variance

TOKENS, EXAMPLES = 2048, 128  # at most about so many
PREFIX_END = 32  # of a prefix that all the examples share, this many tokens are kept at either end


def calibrate(engine: Engine, layers: list[Any], examples: Iterable[Example]) -> Iterator[tuple[Whitening, Tensor]]:
    """For each of PEFT's `layers`, its input's whitening and the root mean square of its output without the bias.

    A token that examples share counts once, whichever engine runs them in whichever passes.
    """
    inputs: list[list[Tensor]] = [[] for _ in layers]
    outputs: list[list[Tensor]] = [[] for _ in layers]
    paths: list[int] = []
    latest: list[Any] = [None, None]

    def record(index: int, layer: Any, arguments: tuple[Tensor, ...], y: Tensor) -> None:
        if arguments[0] is not latest[0]:  # gate and up share their input, and so one copy of it
            latest[:] = arguments[0], arguments[0].flatten(0, -2).to("cpu", copy=True)
        inputs[index].append(latest[1])
        unbiased = y if layer.bias is None else y - layer.bias
        outputs[index].append(unbiased.flatten(0, -2).norm(dim=1, dtype=torch.float32))

    # Sharded processes must make equally many passes, whatever memory each has free.
    options = engine.options.replace(micro_batch_tokens=TOKENS) if engine.sharded else engine.options
    with patched([(engine, "options", options)]), ExitStack() as hooks:
        for index, layer in enumerate(layers):
            hooks.enter_context(layer.register_forward_hook(partial(record, index)))
        engine.visit(_sample(examples), lambda tree: paths.extend(_paths(tree)))

    distinct, measured = torch.from_numpy(np.unique(paths, return_index=True)[1]), None
    for layer, parts, norms in zip(layers, inputs, outputs, strict=True):
        # An expert sees only some tokens, or none.
        tokens = distinct if sum(map(len, parts)) == len(paths) else slice(None)
        parts, norms = parts or [torch.zeros(1, layer.in_features)], norms or [torch.zeros(1, device=engine.device)]
        if parts[0] is not measured:
            with seeded(engine.device, 0):
                measured, whitening = parts[0], Whitening.of(torch.cat(parts)[tokens].to(engine.device).float())
        gain = usual_variance(torch.cat(norms)[tokens], layer.out_features).sqrt()
        yield whitening, gain.where(gain > 0, 1)


def _paths(tree: Tree) -> Iterator[int]:
    """For each node, a hash of the tokens that lead to it."""
    path = [0]
    for token, position in zip(tree.tokens.tolist(), tree.positions.tolist(), strict=True):
        path[position + 1 :] = [hash((path[position], token))]
        yield path[-1]


def _sample(examples: Iterable[Example]) -> list[Example]:
    rows = [example.input_ids for example in islice(examples, EXAMPLES)]
    shared = shared_length(min(rows), max(rows)) if min(rows) != max(rows) else 0
    chosen: list[Example] = []
    for row in rows:
        ids = (row[:PREFIX_END] + row[max(PREFIX_END, shared - PREFIX_END) :])[:TOKENS]
        chosen.append(Example(ids, ids))
        if tree_size(chosen) >= TOKENS:
            break
    return chosen
