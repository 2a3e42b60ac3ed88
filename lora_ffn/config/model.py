"""Which checkpoint to load, and which adapters to put on it."""

import re
from typing import Literal

from pydantic import Field, PositiveFloat, PositiveInt, field_validator

from lora_ffn.config.base import Options
from lora_ffn.config.strategies import Strategy

Dtype = Literal["auto", "bfloat16", "float16", "float32"]


class LoadOptions(Options):
    dtype: Dtype = "auto"
    """Precision of the base weights. auto: bfloat16 where the hardware has it, else float16 (GPU) or float32 (CPU)."""
    quantize: Literal["int8", "nf4", "none"] | None = None
    """int8: hold and multiply the base's matrices in 8 bits, for speed. nf4: hold them in 4 (needs the nf4 extra).
    none: neither, whatever a run or a config file says."""
    trust_remote_code: bool = False
    """Run Python code that ships with the checkpoint."""

    @field_validator("quantize")
    @classmethod
    def _spelt_none(cls, value: str | None) -> str | None:
        return None if value == "none" else value


class ModelOptions(LoadOptions):
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """Hub name or folder of the base model."""
    revision: str | None = None
    """Branch, tag or commit of a hub model."""


class AdapterOptions(Options):
    strategy: Strategy = "gate_up"
    """Which matrices get adapters."""
    rank: PositiveInt = 16
    """Rank of each adapter."""
    alpha: PositiveFloat = 32
    """The update is scaled by alpha / rank."""
    budget: PositiveInt | None = None
    """Use the largest rank that trains at most this many parameters, keeping the update's scale."""
    attention: bool = False
    """Adapt the attention projections as well."""
    layers: str | None = None
    """Adapt only these layers, counted from 0, both ends included: 20-29."""
    dropout: float = Field(default=0.0, ge=0, lt=1)
    """Dropout on the adapters' input. It turns prefix sharing off."""
    rslora: bool = False
    """Scale by alpha / sqrt(rank) instead (rsLoRA)."""
    dora: bool = False
    """Learn each row's magnitude apart from its direction (DoRA)."""
    init_adapter: str | None = None
    """Start from the adapter in this folder, with its rank and matrices."""

    @field_validator("layers", mode="before")
    @classmethod
    def _check_layers(cls, value: object) -> str | None:
        if value is None:
            return None
        if not (re.fullmatch(r"\d+(-\d+)?", str(value)) and _span(str(value))):
            raise ValueError("give one layer or a rising range, such as 20-29")
        return str(value)

    def layer_range(self) -> range | None:
        return None if self.layers is None else _span(self.layers)


def _span(text: str) -> range:
    first, _, last = text.partition("-")
    return range(int(first), int(last or first) + 1)
