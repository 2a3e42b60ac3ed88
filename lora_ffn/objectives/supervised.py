"""Supervised fine-tuning."""

from collections.abc import Sequence

from lora_ffn.engine.batch import Batch, Group, Policy


def supervised(rows: Sequence[Group], policy: Policy | None = None) -> Batch:
    """The mean of -log p over all the rows' labels."""
    examples = [example for row in rows for example in row]
    return Batch(
        groups=[[example] for example in examples],
        loss=lambda _, logprobs: {"loss": -logprobs[0].sum()},
        count=sum(example.label_count for example in examples),
    )
