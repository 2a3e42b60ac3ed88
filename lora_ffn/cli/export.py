"""`lora-ffn export`"""

import json

from lora_ffn.config.inference import ExportConfig


class Command(ExportConfig):
    """Write a run as a GGUF file for llama.cpp and Ollama, or as a clean folder for the hub."""

    as_json: bool = False
    """Print one JSON object."""


def run(command: Command) -> None:
    from lora_ffn.cli.status import status_line
    from lora_ffn.exports.export import export
    from lora_ffn.terminal import byte_size, quote

    with status_line() as progress:
        result = export(command, progress=progress)
    if command.as_json:
        print(json.dumps(vars(result), default=str))
        return
    if result.gguf and result.modelfile:
        print(f"Wrote {result.gguf} ({byte_size(result.gguf.stat().st_size)}) and {result.modelfile}.")
        print(f"Serve it with: llama-server -m {quote(result.gguf)}")
        print(f"Or import it with: ollama create NAME -f {quote(result.modelfile)}")
        print("Quantising changes replies. To see how much, run lora-ffn eval with the server as --endpoint.")
    elif result.gguf:
        print(f"Wrote {result.gguf}. Give it to llama.cpp as --lora, with the base's GGUF.")
        print("For Ollama, or for a file that holds the whole model, add --quantize q8_0.")
    if result.output:
        print(f"Wrote {result.output}. Publish it with: hf upload YOUR_NAME/ADAPTER_NAME {quote(result.output)}")
