"""`lora-ffn train`."""

from lora_ffn.config.train import TrainConfig


class Command(TrainConfig):
    """Fine-tune a checkpoint by strategy. Without --data it trains on a small built-in demo task."""


def run(command: Command) -> None:
    from lora_ffn.training.finetune import finetune

    finetune(command)
