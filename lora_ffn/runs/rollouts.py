"""rollouts.jsonl: some of each step's sampled replies, with their rewards."""

import json
import os
from pathlib import Path
from typing import Any

from lora_ffn.storage import remove, writing

ROLLOUTS = "rollouts.jsonl"


def append_rollouts(folder: Path, step: int, rollouts: list[dict[str, Any]]) -> None:
    if rollouts:
        with writing(folder), (folder / ROLLOUTS).open("a", encoding="utf-8") as file:
            file.writelines(json.dumps({"step": step} | rollout, default=str) + "\n" for rollout in rollouts)


def rewind_rollouts(folder: Path, steps: int) -> None:
    """Drop the lines of the steps that will be run again, and one that a kill cut short."""
    if not steps:
        remove(folder / ROLLOUTS)
    elif (folder / ROLLOUTS).is_file():
        with writing(folder):
            with (folder / ROLLOUTS).open("rb") as file:
                size = 0
                for line in file:
                    if not line.endswith(b"\n") or line.startswith(b'{"step": %d,' % (steps + 1)):
                        break
                    size += len(line)
            os.truncate(folder / ROLLOUTS, size)
