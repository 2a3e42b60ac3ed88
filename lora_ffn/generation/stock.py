"""Replies through transformers' own `generate` and cache, for models that `SharedCache` cannot serve."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedModel, StoppingCriteriaList

from lora_ffn.engine.patching import patched
from lora_ffn.generation.choose import Choice, Completion, extend


def finish_together(
    model: PreTrainedModel, batch: list[Completion], stop_ids: Sequence[int], poll: Callable[[], None]
) -> None:
    """One left-padded batch, whose rows have room for equally many tokens. `generate` is told which to take."""

    def choose(_: Tensor, logits: Tensor) -> Tensor:
        poll()
        extend([Choice(own, row) for row, own in enumerate(batch) if not own.finished], logits, stop_ids)
        tokens = torch.tensor([completion.tokens[-1:] for completion in batch], device=logits.device)
        return torch.zeros_like(logits).scatter_(1, tokens, 1)

    def finished(ids: Tensor, *_: object) -> Tensor:
        return torch.tensor([completion.finished for completion in batch], device=ids.device)

    rows = [[*completion.prompt, *completion.tokens] for completion in batch]
    width = max(map(len, rows))
    with patched(
        [(model, "generation_config", GenerationConfig())]
    ):  # whatever is unset is filled from the model's own
        model.generate(
            input_ids=torch.tensor([row[:1] * (width - len(row)) + row for row in rows], device=model.device),
            attention_mask=torch.tensor(
                [[0] * (width - len(row)) + [1] * len(row) for row in rows], device=model.device
            ),
            max_new_tokens=batch[0].limit - len(batch[0].tokens),
            logits_processor=LogitsProcessorList([choose]),
            stopping_criteria=StoppingCriteriaList([finished]),
            use_cache=True,
        )
