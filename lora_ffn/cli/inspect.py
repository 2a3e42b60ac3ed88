"""`lora-ffn inspect`"""

from itertools import count
from pathlib import Path

from lora_ffn.config.inspect import InspectConfig


class Command(InspectConfig):
    """Show what each layer's feed-forward block does on your data, base against tuned. It changes nothing."""

    output: str | None = None
    """Write the picture to this .png file. By default a new inspect-N.png, and none with --json."""
    as_json: bool = False
    """Print one JSON object."""


def run(command: Command) -> None:
    from pydantic_core import to_json
    from rich.console import Console

    from lora_ffn.inspection.inspect import inspect
    from lora_ffn.inspection.report import activity_table, heading

    if command.as_json:
        print(to_json(inspect(command), inf_nan_mode="null").decode())
        return
    unused = (path for number in count(1) if not (path := Path(f"inspect-{number}.png")).exists())
    result = inspect(command, output=command.output or next(unused))
    print(heading(result))
    Console().print(activity_table(result))
    print(f"Picture: {result.picture}")
