"""The real chat templates that trl ships, each on a byte-level tokenizer that has its special tokens."""

import re
from importlib.util import find_spec
from pathlib import Path

from tests.tiny import tiny_tokenizer

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))
REFUSED = ["idefics2", "idefics3", "llava_next", "smolvlm"]  # as docs/data.md lists them
SPECIAL = re.compile(r"<[|｜][\w▁:/]+[|｜]?>|<\w+\|>|<(?:start|end)_of_\w+>|\[/?(?:INST|TOOL_\w+|AVAILABLE_TOOLS)\]")


def source(name):
    return (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")


def tokenizer_for(name):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = source(name)
    tokenizer.add_tokens(sorted(set(SPECIAL.findall(source(name)))), special_tokens=True)
    eos = "<｜end▁of▁sentence｜>" if name.startswith("deepseek") else "</s>"
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": eos})
    return tokenizer
