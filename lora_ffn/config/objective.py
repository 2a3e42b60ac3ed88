"""What training minimises. objectives/table.py has each objective's defaults, and says which options it takes."""

from typing import Literal

from pydantic import NonNegativeFloat, PositiveFloat

from lora_ffn.config.base import Options


class ObjectiveOptions(Options):
    objective: Literal["auto", "sft", "dpo", "ipo", "simpo", "orpo", "kto"] = "auto"
    """auto: dpo for pairs of a chosen and a rejected reply, kto for replies labelled good or bad, else sft."""
    beta: NonNegativeFloat | None = None
    """How firmly the model is held to where it started. By default 0.1, and 2 for simpo."""
    sft_weight: NonNegativeFloat | None = None
    """Add this multiple of the chosen replies' supervised loss to a preference loss. By default 0, and 1 for orpo."""
    simpo_gamma: NonNegativeFloat | None = None
    """The reward margin that simpo aims for. By default 0.5."""
    bad_weight: PositiveFloat | None = None
    """For kto, the weight of a bad reply beside a good one's. By default 1."""
