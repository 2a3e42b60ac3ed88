"""`lora-ffn eval`"""

import json

from lora_ffn.config.inference import EvalConfig
from lora_ffn.terminal import without_codes


class Command(EvalConfig):
    """Score a run beside its base, or a model alone. Without --data, a run is scored on its held-out rows."""

    as_json: bool = False
    """Print one JSON object."""


def run(command: Command) -> None:
    from rich.console import Console

    from lora_ffn.cli.status import status_line
    from lora_ffn.evaluation.evaluate import evaluate
    from lora_ffn.evaluation.report import scores_notes, scores_table

    with status_line() as progress:
        result = evaluate(command, progress=progress)
    if command.as_json:
        print(json.dumps(result.summary()))
    else:
        Console().print(scores_table(result))
        print(*map(without_codes, scores_notes(result)), sep="\n")
