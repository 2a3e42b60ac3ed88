"""`lora-ffn export`"""

import json

from lora_ffn.config.inference import ExportConfig


class Command(ExportConfig):
    """Write the run's adapter as a GGUF file for llama.cpp and Ollama, or as a clean folder for the hub."""

    as_json: bool = False
    """Print one JSON object."""


def run(command: Command) -> None:
    from lora_ffn.inference.export import export

    result = export(command)
    if command.as_json:
        print(json.dumps(vars(result), default=str))
        return
    if result.gguf:
        print(f"Wrote {result.gguf}. Give it to llama.cpp as --lora, or to Ollama as ADAPTER, with the base's GGUF.")
    if result.output:
        print(f"Wrote {result.output}. Publish it with: hf upload YOUR_NAME/ADAPTER_NAME FOLDER")
