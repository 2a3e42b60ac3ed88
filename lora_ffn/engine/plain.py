"""The stock model, an example at a time. It serves any architecture and device, and is the fast engine's oracle."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from lora_ffn.data.example import IGNORE, Example
from lora_ffn.engine.base import Engine, Place
from lora_ffn.engine.batch import Group


class PlainEngine(Engine):
    name = "plain"

    def _passes(self, groups: Sequence[Group], training: bool) -> list[list[Place]]:
        return [[(index, i)] for index, group in enumerate(groups) for i in range(len(group))]

    @contextmanager
    def _forward(self, examples: list[Example], training: bool) -> Iterator[Sequence[Tensor]]:
        [example] = examples
        ids, labels = torch.tensor([example.input_ids, example.labels], device=self.device)
        logits = self.model(input_ids=ids[None], use_cache=False).logits[0, :-1]
        learned = labels[1:] != IGNORE
        logits = logits[learned].float().div_(self.temperature)
        logprobs = -torch.nn.functional.cross_entropy(logits, labels[1:][learned], reduction="none")
        del logits
        yield [logprobs]
