"""An engine's calls, shared among the processes. All make the same calls, and all get the whole result."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lora_ffn.data.example import Example
from lora_ffn.distributed.world import World
from lora_ffn.engine.base import Abandoned, Engine
from lora_ffn.engine.batch import ACTIVE, Batch, Group, Metrics
from lora_ffn.engine.tree import split_across_ranks


class DataParallel:
    def __init__(self, engine: Engine, world: World) -> None:
        self.engine, self.world = engine, world

    def logprobs(self, examples: Sequence[Example], *, adapter: str | None = ACTIVE) -> list[Tensor]:
        results = [torch.zeros(example.label_count, device=self.world.device) for example in examples]

        def work(own: list[int]) -> Metrics:
            for i, found in zip(own, self.engine.logprobs([examples[i] for i in own], adapter=adapter), strict=True):
                results[i] = found
            return {}

        self._share([[example] for example in examples], work)
        self.world.all_reduce(results)
        return results

    def backward(self, batch: Batch, loss_scale: float = 1.0) -> Metrics:
        metrics = self._share(batch.groups, lambda own: self.engine.backward(batch.select(own), loss_scale))
        self.world.all_reduce([p.grad for p in self.engine.trainable if p.grad is not None])
        return metrics

    def _share(self, groups: Sequence[Group], work: Callable[[list[int]], Metrics]) -> Metrics:
        """The sum of what `work` gives for each process's groups. If one abandons it, all do."""
        try:
            metrics = work(split_across_ranks(groups, self.world.size)[self.world.rank])
            own = {name: float(value) for name, value in metrics.items()}
        except Abandoned:
            own = None
        totals: dict[str, float] = {}
        for figures in self.world.gather(own):
            if figures is None:
                raise Abandoned
            totals |= {name: totals.get(name, 0) + value for name, value in figures.items()}
        return {name: torch.tensor(value, device=self.world.device) for name, value in totals.items()}
