"""Choose the engine, the micro-batch size and activation checkpointing for a model."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist

from lora_ffn.config.base import flag
from lora_ffn.config.engine import EngineOptions
from lora_ffn.engine.base import Engine
from lora_ffn.engine.fast import FastEngine, mixes_only_by_attention
from lora_ffn.engine.memory import fit_passes
from lora_ffn.engine.plain import PlainEngine
from lora_ffn.engine.probe import Probe, nonzero_updates
from lora_ffn.engine.speedups import SPEEDUPS
from lora_ffn.engine.trace import trace
from lora_ffn.errors import LoraFfnError
from lora_ffn.process import tune_memory

log = logging.getLogger(__name__)


def open_engine(
    model: Any,
    options: EngineOptions | None = None,
    *,
    longest: int = 1024,
    tokens: int | None = None,
    training: bool = True,
    together: bool = True,
    exact: bool = True,
) -> Engine:
    """The fastest engine that computes what the stock model does, for rows of up to `longest` tokens.

    `tokens` is about how many it will compute in all, which decides what is worth setting up.
    Unless it must be `exact`, a float32 model may use what is as accurate as stock PEFT in bfloat16.
    When training `together`, all ranks must call this, and they get one verdict.
    """
    tune_memory()
    options = EngineOptions.part_of(options or EngineOptions())
    if exact and options.int8_backward == "auto" and model.get_input_embeddings().weight.dtype == torch.float32:
        options = options.replace(int8_backward="off")
    plain = PlainEngine(model, options)
    plain.options = fit_passes(plain, longest, training)
    if options.engine == "plain":
        return plain
    with nonzero_updates(model), ExitStack() as thaw:
        # The fast routines have no gradient for base weights, which matters only in training.
        for parameter in () if training else plain.trainable:
            thaw.callback(parameter.requires_grad_(False).requires_grad_, True)
        fast, problem = _probed(plain, options, longest, tokens, training, plain.sharded or (training and together))
    if fast is None and options.engine == "fast":
        raise LoraFfnError(f"The fast engine cannot serve this model ({problem}). Pass --engine plain.")
    if fast is None:
        log.warning("Using the plain engine: the fast one cannot serve this model (%s).", problem)
    elif problem:
        log.warning("Padding the rows: the prefix tree failed (%s).", problem)
    return fast or plain


def _probed(
    plain: PlainEngine, options: EngineOptions, longest: int, tokens: int | None, training: bool, together: bool
) -> tuple[FastEngine | None, str | None]:
    """The first fast engine that passes the probe, and why the last one that did not failed."""
    traced = cache(partial(trace, plain.model, plain.layout))
    probe = cache(lambda: Probe(plain, training, traced().dropout))

    @cache
    def build(trees: bool) -> FastEngine:
        fast = FastEngine(plain.model, options.replace(**dict.fromkeys(SPEEDUPS, "off")), traced(), trees)
        fast.options = fit_passes(fast, longest, training)
        return fast

    earlier = None
    for trees in [True, False] if mixes_only_by_attention(plain.layout) else [False]:
        if problem := _problem(lambda trees=trees: probe().mismatch(build(trees)), plain, together):
            earlier = problem
            continue
        fast = build(trees)
        for name, speedup in SPEEDUPS.items():
            asked = getattr(options, name)
            wanted = training and (asked == "on" or (asked == "auto" and speedup.pays(fast, tokens)))
            if _on_any_rank(not wanted, plain, together):  # their hardware may differ
                continue
            if problem := _problem(partial(_switch_on, name, fast, probe(), asked == "on", longest), plain, together):
                fast.switch(**{name: "off"})
                log.log(logging.WARNING if asked == "on" else logging.INFO, "Without %s: %s.", flag(name), problem)
        return fast, earlier
    return None, earlier


def _switch_on(name: str, fast: FastEngine, probe: Probe, forced: bool, longest: int) -> str | None:
    """Returns what speaks against it."""
    speedup = SPEEDUPS[name]
    if obstacle := speedup.obstacle(fast, forced, longest):
        return obstacle
    check = probe.as_accurate(fast) if speedup.judged_by_accuracy(fast, forced) else partial(probe.mismatch, fast)
    fast.switch(**{name: "on"})
    return check()


def _problem(check: Callable[..., str | None], plain: PlainEngine, together: bool) -> str | None:
    try:
        problem = check()
    except Exception as error:  # an unknown architecture can fail in any way
        problem = f"{type(error).__name__}: {error}".splitlines()[0]
    return (problem or "it failed on another rank") if _on_any_rank(problem is not None, plain, together) else None


def _on_any_rank(holds: bool, plain: PlainEngine, together: bool) -> bool:
    if not (together and dist.is_available() and dist.is_initialized()):
        return holds
    count = torch.tensor(int(holds), device=plain.device)
    dist.all_reduce(count)
    return bool(count)
