"""Text for a terminal: users' own, made safe to show or to paste, and counts and sizes."""

import os
import re
import shlex
import subprocess
from pathlib import Path

# Control characters but tab and line feed, and the marks that reorder text. Joiners and wide spaces are ordinary text.
_CODES = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """`text` with line breaks and terminal codes spelt out."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def without_codes(text: str) -> str:
    """A reply or a prompt, with only what a terminal would act on spelt out."""
    return _CODES.sub(lambda code: printable(code[0]), text)


def quote(word: str | Path) -> str:
    """`word` as one argument for the user's shell."""
    return subprocess.list2cmdline([word]) if os.name == "nt" else shlex.quote(str(word))


def shortened(text: str, keep: int) -> str:
    """The ends of `text`, `keep` characters in all. It stays whole unless that would save over a third of it."""
    if len(text) <= 1.5 * keep:
        return text
    return f"{text[: keep // 2]} … {len(text) - keep:,} characters … {text[-keep // 2 :]}"


def counted(number: float, noun: str) -> str:
    return f"{number:,.12g} {noun}{'' if number == 1 else 's'}"


def byte_size(count: int) -> str:
    unit, size = next(((u, s) for u, s in (("GiB", 2**30), ("MiB", 2**20)) if count >= s), ("KiB", 2**10))
    return f"{count / size:.1f} {unit}"
