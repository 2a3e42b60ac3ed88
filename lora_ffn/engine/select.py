"""Choose the engine, the micro-batch size and activation checkpointing for a model."""

import logging
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist

from lora_ffn.config.engine import EngineOptions
from lora_ffn.engine.base import Engine
from lora_ffn.engine.fast import FastEngine, mixes_only_by_attention
from lora_ffn.engine.memory import fit_passes
from lora_ffn.engine.plain import PlainEngine
from lora_ffn.engine.probe import Probe, nonzero_updates
from lora_ffn.engine.trace import trace
from lora_ffn.errors import LoraFfnError
from lora_ffn.process import tune_memory

log = logging.getLogger(__name__)


def open_engine(
    model: Any,
    options: EngineOptions | None = None,
    *,
    longest: int = 1024,
    training: bool = True,
    together: bool = True,
) -> Engine:
    """The fastest engine that computes what the stock model does, for rows of up to `longest` tokens.

    When training `together`, all ranks must call this, and they get one verdict.
    """
    tune_memory()
    options = EngineOptions.part_of(options or EngineOptions())
    plain = PlainEngine(model, options)
    plain.options = fit_passes(plain, longest, training)
    if options.engine == "plain":
        return plain
    with nonzero_updates(model), ExitStack() as thaw:
        # The fast routines have no gradient for base weights, which matters only in training.
        for parameter in () if training else plain.trainable:
            thaw.callback(parameter.requires_grad_(False).requires_grad_, True)
        fast, problem = _probed(plain, options, longest, training, plain.sharded or (training and together))
    if fast is None and options.engine == "fast":
        raise LoraFfnError(f"The fast engine cannot serve this model ({problem}). Pass --engine plain.")
    if fast is None:
        log.warning("Using the plain engine: the fast one cannot serve this model (%s).", problem)
    elif problem:
        log.warning("Taking a row at a time: the prefix tree failed (%s).", problem)
    return fast or plain


def _probed(
    plain: PlainEngine, options: EngineOptions, longest: int, training: bool, together: bool
) -> tuple[FastEngine | None, str | None]:
    """The first fast engine that passes the probe, and why the last one that did not failed."""
    traced = cache(partial(trace, plain.model, plain.layout))
    probe = cache(lambda: Probe(plain, training, traced().dropout))
    earlier = None
    for trees in [True, False] if mixes_only_by_attention(plain.layout) else [False]:
        try:
            fast = FastEngine(plain.model, options, traced(), trees)
            fast.options = fit_passes(fast, longest, training)
            problem = probe().mismatch(fast)
        except Exception as error:  # an unknown architecture can fail in any way
            problem = f"{type(error).__name__}: {error}".splitlines()[0]
        if together and dist.is_available() and dist.is_initialized():
            failures = torch.tensor(int(problem is not None), device=plain.device)
            dist.all_reduce(failures)
            problem = (problem or "it failed on another rank") if failures else None
        if problem is None:
            return fast, earlier
        earlier = problem
    return None, earlier
