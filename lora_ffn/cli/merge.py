"""`lora-ffn merge`"""

import json

from lora_ffn.config.inference import MergeConfig


class Command(MergeConfig):
    """Write a standalone transformers folder with the run's adapter folded into the weights."""

    as_json: bool = False
    """Print one JSON object."""


def run(command: Command) -> None:
    from lora_ffn.exports.merge import merge

    result = merge(command)
    if command.as_json:
        print(json.dumps(vars(result), default=str))
        return
    print(f"Wrote {result.output}: {result.bytes / 1e9:.2f} GB in {result.dtype}, {result.matrices} matrices changed.")
    print(f"Read back, they differ from base + adapter by {result.error:.2%} of the adapter's update.")
