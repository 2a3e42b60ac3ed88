"""What training minimises. objectives/table.py has each objective's defaults, and says which options it takes."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from lora_ffn.config.base import Options


class RewardOptions(Options):
    reward: list[str] | None = None
    """What scores a reply: FILE.py:FUNCTION, exact_match, final_number, regex:PATTERN, json or json:SCHEMA_FILE."""
    reward_weights: list[float] | None = None
    """A weight for each reward in their sum. By default 1."""


class ObjectiveOptions(RewardOptions):
    objective: Literal["auto", "sft", "dpo", "ipo", "simpo", "orpo", "kto", "grpo"] = "auto"
    """auto: grpo with --reward, dpo for chosen and rejected replies, kto for replies labelled good or bad, else sft."""
    beta: NonNegativeFloat | None = None
    """How firmly the model is held to where it started. By default 0.1, 2 for simpo and 0 for grpo."""
    sft_weight: NonNegativeFloat | None = None
    """Add this multiple of the chosen replies' supervised loss to a preference loss. By default 0, and 1 for orpo."""
    simpo_gamma: NonNegativeFloat | None = None
    """The reward margin that simpo aims for. By default 0.5."""
    bad_weight: PositiveFloat | None = None
    """For kto, the weight of a bad reply beside a good one's. By default 1."""
    generations: int | None = Field(default=None, ge=2)
    """For grpo, the replies sampled for each prompt. By default 8."""
    max_new_tokens: PositiveInt | None = None
    """For grpo, the longest reply. By default 256."""
    temperature: PositiveFloat | None = None
    """For grpo, how freely replies are sampled. By default 1."""
    grpo_loss: Literal["dapo", "grpo", "dr_grpo"] | None = None
    """What is averaged. dapo (the default): all tokens. grpo: each reply, then replies. dr_grpo: the token limit."""
