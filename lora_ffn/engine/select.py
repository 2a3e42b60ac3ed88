"""Choose the engine, the micro-batch size and activation checkpointing for a model."""

import logging
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist

from lora_ffn.config.engine import EngineOptions
from lora_ffn.engine.base import Engine
from lora_ffn.engine.fast import FastEngine, mixes_only_by_attention
from lora_ffn.engine.memory import fit_passes
from lora_ffn.engine.plain import PlainEngine
from lora_ffn.engine.probe import measure, mismatch, nonzero_updates
from lora_ffn.errors import LoraFfnError


def open_engine(
    model: Any, options: EngineOptions, *, longest: int, training: bool = True, together: bool = True
) -> Engine:
    """The fastest engine that computes what the stock model does, for rows of up to `longest` tokens.

    When training `together`, all ranks must call this, and they get one verdict.
    """
    options = EngineOptions.part_of(options)
    plain = PlainEngine(model, options)
    engine: Engine = plain
    if options.engine != "plain":
        with nonzero_updates(model), ExitStack() as thaw:
            # The fast routines have no gradient for base weights, which matters only in training.
            for parameter in () if training else plain.trainable:
                thaw.callback(parameter.requires_grad_(False).requires_grad_, True)
            engine = _probed(plain, options, training, plain.sharded or (training and together))
    engine.options = fit_passes(engine, longest, training)
    return engine


def _probed(plain: PlainEngine, options: EngineOptions, training: bool, together: bool) -> Engine:
    expected = measure(plain, training)
    dtype = plain.model.get_input_embeddings().weight.dtype
    earlier = None
    for trees in [True, False] if mixes_only_by_attention(plain.layout) else [False]:
        try:
            fast = FastEngine(plain.model, options, trees)
            problem = mismatch(measure(fast, training), expected, dtype)
        except Exception as error:  # an unknown architecture can fail in any way
            problem = f"{type(error).__name__}: {error}".splitlines()[0]
        if together and dist.is_available() and dist.is_initialized():
            failures = torch.tensor(int(problem is not None), device=plain.device)
            dist.all_reduce(failures)
            problem = (problem or "it failed on another rank") if failures else None
        if problem is None:
            if earlier:
                logging.getLogger(__name__).warning("Taking a row at a time: the prefix tree failed (%s).", earlier)
            return fast
        earlier = problem
    if options.engine == "fast":
        raise LoraFfnError(f"The fast engine cannot serve this model ({problem}). Pass --engine plain.")
    logging.getLogger(__name__).warning("Using the plain engine: the fast one cannot serve this model (%s).", problem)
    return plain
