"""Find and run llama.cpp's own converter and quantiser."""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from lora_ffn.config.inference import LLAMA_CPP_VARIABLE
from lora_ffn.errors import LoraFfnError

CONVERTER, QUANTIZER = "convert_hf_to_gguf.py", "llama-quantize"
CONVERTER_TYPES = ("f32", "f16", "bf16", "q8_0")  # these need no quantiser
_LAST_LINES = 6  # of a failed program's output


@dataclass(frozen=True)
class LlamaCpp:
    converter: Path
    quantizer: str | None

    def convert(self, folder: Path, path: Path, *flags: str) -> None:
        _run(CONVERTER, sys.executable, self.converter, folder, "--outfile", path, *flags)

    def quantize(self, source: Path, path: Path, kind: str) -> None:
        assert self.quantizer
        _run(QUANTIZER, self.quantizer, source, path, kind.upper())


def find_llama_cpp(source: str | None, kind: str) -> LlamaCpp:
    """The programs that write a file of this type, or one error that says how to get all that is missing."""
    source, missing = source or os.environ.get(LLAMA_CPP_VARIABLE), []
    folder = Path(source).expanduser().absolute() if source else None
    converter = folder / CONVERTER if folder else Path(shutil.which(CONVERTER) or "")
    if not converter.is_file():
        missing.append(
            f"{CONVERTER}{f', which is not in {source}' if source else ''}. Run `git clone --depth 1 "
            "https://github.com/ggml-org/llama.cpp` and pass that folder as --llama-cpp. It needs no build."
        )
    if not find_spec("sentencepiece"):
        missing.append("sentencepiece, which the converter imports. Run `pip install sentencepiece`.")
    quantizer = (folder and shutil.which(QUANTIZER, path=folder / "build/bin")) or shutil.which(QUANTIZER)
    if not quantizer and kind not in CONVERTER_TYPES:
        missing.append(
            f"{QUANTIZER}, on PATH. Run `conda install -c conda-forge llama.cpp` or `brew install llama.cpp`. "
            "--quantize q8_0 does without it."
        )
    if missing:
        raise LoraFfnError("\n- ".join([f"--quantize {kind} needs:", *missing]))
    return LlamaCpp(converter, quantizer)


def _run(name: str, *command: str | Path) -> None:
    done = subprocess.run(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        env=os.environ | {"HF_HUB_OFFLINE": "1"},  # for some families the converter would trust code from the hub
    )
    if done.returncode:
        # The indented lines are a traceback's.
        lines = [line[:300] for line in done.stdout.splitlines() if line.strip() and not line.startswith("  ")]
        ending = "\n".join(lines[-_LAST_LINES:])
        raise LoraFfnError(
            f"llama.cpp's {name} failed with status {done.returncode}. A newer llama.cpp may help. It said:\n{ending}"
        )
