"""What a built-in objective is given for each step, and what it hands back."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from lora_ffn.config.train import TrainConfig
from lora_ffn.data.chat.format import ChatFormat
from lora_ffn.data.corpus import Corpus
from lora_ffn.distributed.world import World
from lora_ffn.engine.base import Engine
from lora_ffn.engine.batch import Batch, Policy
from lora_ffn.objectives.reference import Reference


@dataclass(frozen=True)
class Context:
    config: TrainConfig
    """With its objective's defaults filled in."""
    chat: ChatFormat
    world: World
    engine: Engine
    """This process's own."""
    policy: Policy
    """Shares its work among the processes, which must all make the same calls."""
    reference: Reference
    reference_sums: Callable[[], list[list[float]]]
    """For each of these rows, the reference's log-probability of each example's labels. Computed once a run."""
    updates: int
    """The optimizer steps so far. With none, the policy is the reference."""
    steps: int
    """How many the whole run has."""
    held_out: bool
    """The rows are being evaluated, not trained on."""
    seed: int
    """The same on every process. It follows from the step's number, and is always the same for held-out rows."""


@dataclass(frozen=True)
class Work:
    batch: Batch
    """It may have no groups. Its `count` weighs the figures of one part of the held-out rows against the others."""
    figures: dict[str, float] = field(default_factory=dict)
    """Those that need no pass. They replace any of the same name: the batch's "loss", or the step's "tokens"."""
    rollouts: list[dict[str, Any]] = field(default_factory=list)
    """Sampled replies for the run folder, as JSON."""


MakeWork = Callable[[Corpus, Context], Work]
"""Keeps no state between steps, so that a run resumes exactly."""
