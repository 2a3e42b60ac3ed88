"""How a step is computed. None of this changes its result by more than rounding does."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveInt

from lora_ffn.config.base import Options

Switch = Literal["auto", "on", "off"]


class EngineOptions(Options):
    engine: Literal["auto", "fast", "plain"] = "auto"
    """auto: the fast engine if it matches the stock model in a start-up probe, else the plain one."""
    micro_batch_tokens: PositiveInt | None = None
    """The most tokens in one forward pass. By default what fits in memory."""
    activation_checkpointing: Switch = "auto"
    """Recompute each layer in the backward pass. auto: only in passes of more than --checkpoint-above tokens."""
    checkpoint_above: NonNegativeInt | None = None
    """By default the most tokens that fit in memory without recomputation."""
    int8_backward: Switch = "auto"
    """Multiply gradients by an int8 copy of the base. auto: if it fits, pays and is as accurate as stock PEFT."""
    compile: Switch = "auto"
    """Compile the pointwise work. auto: if there is a compiler, and the run is long enough to earn that back."""
    cuda_graphs: Switch = "auto"
    """Launch a small pass's kernels in one call. auto: on an NVIDIA GPU, if the model allows it."""
