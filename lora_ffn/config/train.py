"""The options of a training run."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from lora_ffn.config.base import Options
from lora_ffn.config.data import DataOptions
from lora_ffn.config.engine import EngineOptions
from lora_ffn.config.model import AdapterOptions, ModelOptions
from lora_ffn.config.objective import ObjectiveOptions


class OptimizerOptions(Options):
    """The rows and the rate of each step."""

    optimizer: Literal["muon", "adamw"] = "muon"
    """muon: whitened Muon, whose default rate needs no tuning. adamw: AdamW, with defaults of its own."""
    lr: PositiveFloat | None = None
    """The highest learning rate. By default from the rank, alpha and steps; 5e-4 with AdamW."""
    lora_plus: float = Field(default=1.0, ge=1)
    """Train the B matrices at this multiple of the rate (LoRA+)."""
    schedule: Literal["cosine", "linear", "constant"] | None = None
    """How the rate falls after the warm-up. By default linear, and cosine with AdamW."""
    warmup_steps: NonNegativeInt | None = None
    """Steps over which the rate rises. By default a twentieth of the run, and none with a constant schedule."""
    epochs: PositiveFloat | None = None
    """By default 3 up to 2,000 rows, 2 up to 3,000, then 1; with Muon, enough for 40 steps."""
    max_steps: PositiveInt | None = None
    """Train for this many steps. With --epochs, the shorter of the two counts."""
    batch_size: PositiveInt = 16
    """Rows in one optimizer step, over all processes. Micro-batching is automatic."""
    shuffle: bool = True
    """Draw a new row order for each epoch."""
    weight_decay: NonNegativeFloat = 0.0
    """Decoupled weight decay."""
    max_grad_norm: NonNegativeFloat = 1.0
    """Clip the gradient to this norm. 0: no clipping."""


class SelectionOptions(Options):
    """Which step's adapter the run ends with."""

    eval_every: NonNegativeInt | None = None
    """Measure the held-out loss every so many steps. 0: only before and after. By default within 5% of the time."""
    patience: PositiveInt | None = None
    """Stop after this many evaluations in a row without a new best."""
    keep: Literal["best", "last"] = "best"
    """End with the adapter of the lowest held-out loss, or with that of the last step."""


class RunOptions(Options):
    """Where a run is written and what it shows. These may change when it is resumed."""

    output: str | None = None
    """The run folder. By default a new one under runs/."""
    overwrite: bool = False
    """Replace the run that --output holds."""
    resume: bool = False
    """Continue the run in --output, or else the latest one under runs/ with these settings."""
    save_every: PositiveInt | None = None
    """Write a checkpoint every so many steps, besides those written by the clock."""
    save_minutes: PositiveFloat = 5
    """Write a checkpoint when the last one is this many minutes old."""
    keep_checkpoints: PositiveInt = 2
    """How many of the newest checkpoints to keep, besides the best."""
    samples: NonNegativeInt = 3
    """Held-out prompts to answer before and after training. 0: none."""
    sample_tokens: PositiveInt | None = None
    """The longest such answer, in tokens. By default twice the longest expected one, and at least 256, or 64 before
    training."""
    report_to: list[Literal["tensorboard", "wandb", "mlflow"]] = []
    """Trackers that receive the settings and each step's figures."""
    shard: bool = False
    """Split the base model's layers over the processes (FSDP2), as an accelerate FSDP config also does."""


# Fields are listed from the last base to the first, so `--help` starts with the model.
class TrainConfig(
    EngineOptions,
    RunOptions,
    SelectionOptions,
    OptimizerOptions,
    ObjectiveOptions,
    DataOptions,
    AdapterOptions,
    ModelOptions,
):
    """Everything that `finetune` and `lora-ffn train` take."""
