"""`lora-ffn generate`"""

import json

from lora_ffn.config.inference import GenerateConfig
from lora_ffn.terminal import without_codes


class Command(GenerateConfig):
    """Answer a prompt, or every row of a file, with a run or a model."""

    as_json: bool = False
    """Print a line of JSON for each prompt."""


def run(command: Command) -> None:
    from lora_ffn.cli.status import status_line
    from lora_ffn.generation.generate import generate

    with status_line() as progress:
        replies = generate(command, progress=progress)
    if command.as_json:
        for reply in replies:
            print(json.dumps(vars(reply)))
    elif command.output:
        print(f"Wrote {len(replies):,} replies to {command.output}.")
    elif len(replies) == 1:
        print(without_codes(replies[0].completion))
    else:
        print(without_codes("\n\n".join(f"> {reply.prompt}\n{reply.completion}" for reply in replies)))
