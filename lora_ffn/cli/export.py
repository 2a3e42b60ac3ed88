"""`lora-ffn export`"""

import json

from lora_ffn.config.inference import ExportConfig


class Command(ExportConfig):
    """Write the run's adapter as a GGUF file for llama.cpp, or as a clean folder for the hub.

    Ollama takes no adapters: run merge, and name that folder after FROM in a Modelfile.
    """

    as_json: bool = False
    """Print one JSON object."""


def run(command: Command) -> None:
    from lora_ffn.exports.export import export
    from lora_ffn.terminal import quote

    result = export(command)
    if command.as_json:
        print(json.dumps(vars(result), default=str))
        return
    if result.gguf:
        print(f"Wrote {result.gguf}. Give it to llama.cpp as --lora, with the base's GGUF.")
        print("For Ollama, run lora-ffn merge instead, and name that folder after FROM in a Modelfile.")
    if result.output:
        print(f"Wrote {result.output}. Publish it with: hf upload YOUR_NAME/ADAPTER_NAME {quote(result.output)}")
