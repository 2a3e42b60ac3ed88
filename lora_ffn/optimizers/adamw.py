"""AdamW, with LoRA+."""

from typing import Any

from torch.optim import AdamW

from lora_ffn.config.train import OptimizerOptions
from lora_ffn.optimizers.pairs import LoraPair


def adamw(pairs: dict[str, LoraPair], options: OptimizerOptions) -> AdamW:
    """LoRA+ raises the rate of everything but A, which as in PEFT includes DoRA's magnitudes."""
    others = [p for pair in pairs.values() for p in (pair.b, pair.magnitude) if p is not None]
    groups: list[dict[str, Any]] = [
        {"params": [pair.a for pair in pairs.values()]},
        {"params": others, "lr_multiple": options.lora_plus},
    ]
    return AdamW(groups, options.lr, weight_decay=options.weight_decay, fused=True)
