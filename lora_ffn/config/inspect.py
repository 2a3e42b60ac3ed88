"""The options of `inspect`."""

from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from lora_ffn.config.data import SourceOptions
from lora_ffn.config.inference import TargetOptions


class InspectConfig(SourceOptions, TargetOptions):
    limit: PositiveInt = 32
    """Measure on this many rows, drawn at random."""
    seed: NonNegativeInt = 0
    """Seeds the rows that --limit draws."""
    signal: Literal["hidden", "activation"] = "hidden"
    """What to measure. hidden: act(gate(x)) * up(x), which the down matrix receives. activation: act(gate(x))."""
    near_zero: PositiveFloat = 0.01
    """A value of smaller magnitude counts as near zero."""
    top: float = Field(default=0.08, gt=0, le=1)
    """The share of the busiest neurons whose part of the total magnitude is reported."""
    output: str | None = None
    """Write the picture to this .png file."""
    overwrite: bool = False
    """Replace the --output file if it exists."""
