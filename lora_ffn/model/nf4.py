"""Keep bitsandbytes' 4-bit layers trainable, and its import quiet and rare."""

import logging
import sys
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from typing import Any
from unittest.mock import patch

import torch


def import_bitsandbytes() -> None:
    """On some CPUs its import asks the hub for a kernel, then advises trust_remote_code.

    That kernel serves only the repacked weights that `keep_trainable` rules out.
    """
    log, kernels = logging.getLogger("bitsandbytes.backends.cpu.ops"), sys.modules.get("kernels")
    log.disabled, sys.modules["kernels"] = True, None  # type: ignore[assignment]
    try:
        import_module("bitsandbytes")
    finally:
        log.disabled = False
        del sys.modules["kernels"]
        if kernels:
            sys.modules["kernels"] = kernels


def without_unused_bitsandbytes() -> AbstractContextManager[Any]:
    """Keep PEFT from importing it, which takes seconds, to look for layers that no model can have before that."""
    if "bitsandbytes" in sys.modules:
        return nullcontext()
    return patch.multiple("peft.tuners.lora.model", is_bnb_available=lambda: False, is_bnb_4bit_available=lambda: False)


def quantized_layers(model: torch.nn.Module) -> list[Any]:
    """The model's bitsandbytes 4-bit layers."""
    return [module for module in model.modules() if hasattr(module._parameters.get("weight"), "quant_state")]


def keep_trainable(model: torch.nn.Module) -> None:
    """Stop bitsandbytes from repacking 4-bit weights at the first evaluation on a CPU with AVX-512 bf16.

    The repacked form has no backward pass.
    """
    for layer in quantized_layers(model):
        layer.support_avx512bf16_for_cpu = False
