"""What `lora-ffn params` reports on."""

from typing import Literal, Self

from pydantic import Field, PositiveInt, model_validator

from lora_ffn.config.base import flag
from lora_ffn.config.model import AdapterOptions, ModelOptions

DIMENSIONS = ("d_model", "d_ff", "num_layers", "heads", "kv_heads", "vocab_size", "tied")


class ParamsConfig(ModelOptions):
    rank: list[PositiveInt] = Field(default=[AdapterOptions.model_fields["rank"].default], min_length=1)
    """One rank or several."""
    budget: PositiveInt | None = None
    """Find each strategy's largest rank within this many parameters. By default, within what gate_up trains."""
    attention: bool = False
    """Add the attention projections to every strategy."""
    layers: str | None = Field(default=None, coerce_numbers_to_str=True)
    """Count only these layers, from 0, both ends included: 20-29."""
    dora: bool = False
    """Count DoRA's magnitudes too."""
    max_length: PositiveInt = 1024
    """Estimate the memory for rows of this many tokens."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Estimate the memory for this kind of device. auto: this machine's."""

    d_model: PositiveInt | None = None
    """Instead of a model: the hidden size of a Llama-style one."""
    d_ff: PositiveInt | None = None
    """With --d-model: the width of the FFN."""
    num_layers: PositiveInt = 1
    """With --d-model: the number of layers."""
    heads: PositiveInt | None = None
    """With --d-model: the attention heads, to count the attention strategies."""
    kv_heads: PositiveInt | None = None
    """With --heads: the key and value heads, if there are fewer."""
    vocab_size: PositiveInt | None = None
    """With --heads: the vocabulary, to count the whole model."""
    tied: bool = False
    """With --vocab-size: the head shares the embedding's weights."""

    @model_validator(mode="after")
    def _check_dimensions(self) -> Self:
        defaults = type(self).model_fields
        given = [name for name in DIMENSIONS if getattr(self, name) != defaults[name].default]
        if given and self.model != defaults["model"].default:
            raise ValueError(f"{flag(given[0])} describes a model by hand. Pass it or --model, not both.")
        if given and not (self.d_model and self.d_ff):
            raise ValueError("Bare dimensions need both --d-model and --d-ff.")
        if (self.kv_heads or self.vocab_size) and not self.heads:
            raise ValueError("--kv-heads and --vocab-size need --heads.")
        if self.d_model and self.heads and self.d_model % self.heads:
            raise ValueError(f"--heads {self.heads} does not divide --d-model {self.d_model}.")
        return self
