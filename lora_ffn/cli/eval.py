"""`lora-ffn eval`"""

import json

from lora_ffn.config.inference import EvalConfig


class Command(EvalConfig):
    """Score a run beside its base, a model alone, or several runs beside the first. By default on held-out rows."""

    as_json: bool = False
    """Print one JSON object."""


def run(command: Command) -> None:
    from lora_ffn.cli.status import status_line
    from lora_ffn.evaluation.evaluate import evaluate

    with status_line() as progress:
        result = evaluate(command, progress=progress)
    print(json.dumps(result.summary()) if command.as_json else result)
