"""The rows and the learning rate of each step. Both follow from the step's number, so resuming needs only that."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from lora_ffn.config.train import TrainConfig
from lora_ffn.errors import LoraFfnError

# Small sets need repeating before they show; beyond this many rows seen, repeats mostly cost time.
ROWS_WORTH_REPEATING = 6000
FEWEST_STEPS = 40  # with Muon. Three epochs of thirty rows are six steps, which teach nothing.


@dataclass(frozen=True)
class Schedule:
    """Steps count from 1. A step never spans two epochs, so an epoch's last step may be smaller."""

    config: TrainConfig
    row_count: int

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.row_count / self.config.batch_size)

    @property
    def steps(self) -> int:
        epochs, max_steps = self.config.epochs, self.config.max_steps
        if epochs is None and max_steps is not None:
            return max_steps
        fewest = 1 if self.config.optimizer == "adamw" else math.ceil(FEWEST_STEPS / self.steps_per_epoch)
        epochs = epochs or max(fewest, min(3, ROWS_WORTH_REPEATING // self.row_count))
        steps = max(1, round(epochs * self.steps_per_epoch))
        return min(steps, max_steps or steps)

    @property
    def warmup_steps(self) -> int:
        if self.config.warmup_steps is not None:
            return self.config.warmup_steps
        return 0 if self.config.schedule == "constant" else self.steps // 20

    @property
    def peak_lr(self) -> float:
        if self.config.lr is None:
            raise LoraFfnError("The default rate depends on the adapter and the rows. Give the config an `lr`.")
        return self.config.lr

    def rows(self, step: int) -> list[int]:
        epoch, position = divmod(step - 1, self.steps_per_epoch)
        start = position * self.config.batch_size
        stop = min(start + self.config.batch_size, self.row_count)
        if not self.config.shuffle:
            return list(range(start, stop))
        return _order(self.row_count, self.config.seed, epoch)[start:stop].tolist()

    def lr(self, step: int) -> float:
        """Neither the first step nor the last has a rate of zero."""
        if step <= self.warmup_steps:
            return self.peak_lr * step / self.warmup_steps
        done = (step - 1 - self.warmup_steps) / (self.steps - self.warmup_steps)
        factors = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
        return self.peak_lr * factors[self.config.schedule or "linear"]


@lru_cache(maxsize=1)
def _order(row_count: int, seed: int, epoch: int) -> np.ndarray:
    # NumPy promises the same stream in every release only for RandomState.
    return np.random.RandomState(np.random.SeedSequence([seed, epoch]).generate_state(4)).permutation(row_count)
