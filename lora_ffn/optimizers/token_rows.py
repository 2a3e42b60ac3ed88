"""Trainable rows of the embedding and the head. They are no LoRA pair, so the built-in rules give them AdamW."""

from torch import nn
from torch.optim import Optimizer

from lora_ffn.adapters.token_rows import trained_rows

LARGEST_STEP = 0.03  # of a typical entry, which is 0.13 in one model's embedding and 0.02 in another's
_SAMPLE = 4096  # rows


def add_token_rows(optimizer: Optimizer, model: nn.Module, lr: float) -> None:
    """Weight decay is off for them: it would pull them towards zero, not towards the base's rows."""
    for rows, layer in trained_rows(model).items():
        multiple = min(1, LARGEST_STEP * float(layer.get_parameter("weight")[:_SAMPLE].float().std()) / lr)
        optimizer.add_param_group({"params": [rows], "lr": lr * multiple, "lr_multiple": multiple, "weight_decay": 0.0})
