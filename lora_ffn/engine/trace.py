"""Learn what a model does by running it on a few tokens. Names in its config would only allow a guess."""

import math
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lora_ffn.engine.kernels.head import LogitRule
from lora_ffn.engine.kernels.softcap import soft_cap_
from lora_ffn.engine.patching import patched
from lora_ffn.model.hardware import fork_rng
from lora_ffn.model.layout import Ffn, Layout


@dataclass(frozen=True)
class Trace:
    logit_rule: LogitRule
    last_ffn: Ffn | None
    """The block, if any, that runs once and after every other matrix. Its output matters only at labels."""
    dropout: bool
    """Training draws random numbers that change the output."""


@torch.no_grad()
def trace(model: Any, layout: Layout) -> Trace:
    """Raises `NotImplementedError` if the model does more to its head's output than scale and cap it."""
    head, device = model.get_output_embeddings(), model.get_input_embeddings().weight.device
    ids = torch.arange(101, 109, device=device)[None] % layout.config.vocab_size
    known = torch.linspace(-100, 100, len(head.weight), device=device)
    known[0], known[1] = 2**-12, 2**20  # where a cap does nothing, and where it is all that is left
    states: list[Tensor] = []
    order: list[nn.Module] = []

    def known_logits(hidden: Tensor) -> Tensor:
        states.append(hidden)
        return known.clone()[None, None]

    def run(training: bool) -> Tensor:
        modes = [(module, "training", training) for module in model.modules()]
        with patched([*modes, (head, "forward", known_logits)]), torch.autocast(device.type, enabled=False):
            return model(input_ids=ids, use_cache=False).logits.flatten().float()

    with ExitStack() as hooks:
        with_matrices = {m for m in model.modules() if any(p.ndim > 1 for p in m.parameters(recurse=False))}
        for module in (with_matrices | {ffn.module for ffn in layout.ffns}) - {head}:
            hooks.enter_context(module.register_forward_hook(lambda module, *_: order.append(module)))
        logits = run(training=False)
    with fork_rng(device):
        before = _random_state(device)
        run(training=True)
        drew = not torch.equal(before, _random_state(device))
    last = next((ffn for ffn in layout.ffns if ffn.module is order[-1] and order.count(ffn.module) == 1), None)
    return Trace(_logit_rule(known, logits), last, drew and not torch.equal(*states))


def _random_state(device: torch.device) -> Tensor:
    own = [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
    return torch.cat([torch.get_rng_state(), *own])


def _logit_rule(known: Tensor, logits: Tensor) -> LogitRule:
    factor, largest = (logits[:2] / known[:2]).tolist()
    cap = None if math.isclose(factor, largest, rel_tol=1e-3) else float(logits[1])
    if logits.shape != known.shape or not torch.allclose(soft_cap_(known * factor, cap), logits, rtol=1e-4):
        raise NotImplementedError("it does more to its logits than scale and cap them")
    return LogitRule(1.0 if math.isclose(factor, 1, rel_tol=1e-6) else factor, cap)
