"""Which checkpoint to load, and which adapters to put on it."""

from typing import Literal

from pydantic import Field, PositiveFloat, PositiveInt

from lora_ffn.config.base import Options
from lora_ffn.strategies import Strategy

Dtype = Literal["auto", "bfloat16", "float16", "float32"]


class LoadOptions(Options):
    dtype: Dtype = "auto"
    """Precision of the base weights. auto: bfloat16 where the hardware has it, else float16 (GPU) or float32 (CPU)."""
    quantize: Literal["nf4"] | None = None
    """Hold the base weights in 4 bits (QLoRA). Needs the nf4 extra."""
    trust_remote_code: bool = False
    """Run Python code that ships with the checkpoint."""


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
    """Use the largest rank that trains at most this many parameters, keeping alpha / rank."""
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
