"""`lora-ffn params`"""

from lora_ffn.config.params import ParamsConfig
from lora_ffn.params.report import parameter_report
from lora_ffn.params.text import Format, render


class Command(ParamsConfig):
    """Report each strategy's formula, parameters and memory, from a model's config or from bare dimensions."""

    format: Format = "table"
    """How to print the report."""
    as_json: bool = False
    """The same as --format json."""


def run(command: Command) -> None:
    print(render(parameter_report(command), "json" if command.as_json else command.format))
