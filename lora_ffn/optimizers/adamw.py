"""AdamW, with LoRA+."""

from typing import Any

from torch.optim import AdamW

from lora_ffn.config.train import OptimizerOptions
from lora_ffn.optimizers.pairs import LoraPair


def adamw_groups(pairs: dict[str, LoraPair], options: OptimizerOptions) -> list[dict[str, Any]]:
    """The A matrices, and the rest. LoRA+ raises the rate of the rest, which as in PEFT includes DoRA's magnitudes."""
    others = [p for pair in pairs.values() for p in (pair.b, pair.magnitude) if p is not None]
    return [{"params": [pair.a for pair in pairs.values()]}, {"params": others, "lr_multiple": options.lora_plus}]


def adamw(pairs: dict[str, LoraPair], options: OptimizerOptions) -> AdamW:
    return AdamW(adamw_groups(pairs, options), options.lr or 1, weight_decay=options.weight_decay, fused=True)
