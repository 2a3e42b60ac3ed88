"""How a step is computed. None of this changes its result beyond rounding."""

from typing import Literal

from pydantic import PositiveInt

from lora_ffn.config.base import Options


class EngineOptions(Options):
    engine: Literal["auto", "fast", "plain"] = "auto"
    """auto: the fast engine if it matches the stock model in a start-up probe, else the plain one."""
    micro_batch_tokens: PositiveInt | None = None
    """The most tokens in one forward pass. By default what fits in memory."""
    activation_checkpointing: Literal["auto", "on", "off"] = "auto"
    """Recompute each layer in the backward pass. auto: only if the longest row does not fit otherwise."""
