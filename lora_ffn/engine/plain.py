"""The stock model, an example at a time. It serves any architecture and device, and is the fast engine's oracle."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lora_ffn.data.example import IGNORE, Example
from lora_ffn.engine.base import Engine


class PlainEngine(Engine):
    name = "plain"
    description = "plain (the stock model, a row at a time)"

    def _micro_batches(self, examples: Sequence[Example], training: bool) -> list[list[int]]:
        return [[i] for i in range(len(examples))]

    def _pass(self, examples: list[Example], scale: float | None, training: bool) -> Tensor:
        [example] = examples
        ids, labels = torch.tensor([example.input_ids, example.labels], device=self.device)
        logits = self.model(input_ids=ids[None], use_cache=False).logits[0, :-1]
        learned = labels[1:] != IGNORE
        loss = torch.nn.functional.cross_entropy(logits[learned].float(), labels[1:][learned], reduction="sum")
        if scale is not None:
            (loss * scale).backward()
        return loss.detach()[None]
