"""Import this first, and a benchmark and its subprocesses use the lora_ffn of this checkout, installed or not."""

import os
import sys
from collections.abc import Callable
from pathlib import Path

ROOT = str(Path(__file__).resolve().parents[1])
sys.path.insert(0, ROOT)
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [ROOT, os.environ.get("PYTHONPATH")]))


def run(main: Callable[[], object]) -> None:
    from lora_ffn import LoraFfnError

    try:
        main()
    except LoraFfnError as error:
        sys.exit(f"error: {error}")
