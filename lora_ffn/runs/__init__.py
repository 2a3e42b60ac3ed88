"""What a run folder holds: its record, log, card and curve."""

from lora_ffn.runs.record import read_run

__all__ = ["read_run"]
