"""Users' text, made safe to show in a terminal or to paste into one."""

import os
import shlex
import subprocess
from pathlib import Path


def printable(text: str) -> str:
    """`text` with line breaks and terminal codes spelt out."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def quote(word: str | Path) -> str:
    """`word` as one argument for the user's shell."""
    return subprocess.list2cmdline([word]) if os.name == "nt" else shlex.quote(str(word))
