"""`lora-ffn data`"""

import json
import logging

from pydantic import NonNegativeInt

from lora_ffn.config.train import TrainConfig


class Command(TrainConfig):
    """Show which tokens of a data set would be learned. Takes the options of `train`, and refuses what it would."""

    examples: NonNegativeInt = 2
    """How many rows to spell out."""
    as_json: bool = False
    """Print every example's input_ids and labels, a line each, in file order and with the held-out rows."""


def run(command: Command) -> None:
    from rich.console import Console

    from lora_ffn.preview.report import preview_data, side_names

    preview = preview_data(command, examples=command.examples)
    if command.as_json:
        sides = side_names(preview.data.all_rows)
        for i, example in enumerate(example for row in preview.data.all_rows for example in row):
            print(json.dumps(vars(example) | ({"side": sides[i]} if sides else {})))
    else:
        Console().print(preview)
    log = logging.getLogger(__name__)
    if command.as_json and preview.data.demo:
        log.warning("No --data was given, so these rows are the generated demo task.")
    for notice in preview.data.notices:
        log.warning("%s", notice)
