"""Opening text files, and reading documents from them."""

import gzip
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from lora_ffn.data.values import MAX_ROW_CHARACTERS, Rows
from lora_ffn.errors import LoraFfnError

BOM = "\ufeff"
SECTION_CHARACTERS = MAX_ROW_CHARACTERS // 2
DOCUMENTS = (".txt", ".text", ".md", ".markdown")
JSON = (".jsonl", ".ndjson", ".json")
DELIMITED = (".csv", ".tsv", ".tab")
WORKBOOKS = (".xlsx", ".xlsm")
PARQUET = (".parquet", ".pq")
KINDS = (*JSON, *DELIMITED, *DOCUMENTS, *WORKBOOKS, *PARQUET)
GZIP = (".gz", ".gzip")


def kind_of(path: Path) -> str:
    """The suffix that tells the format, in lower case."""
    return (Path(path.stem) if path.suffix.lower() in GZIP else path).suffix.lower()


@contextmanager
def open_text(path: Path, encoding: str, newline: str | None = None) -> Iterator[TextIO]:
    """The text after any byte-order mark. What goes wrong while reading it becomes a `LoraFfnError`."""
    opener: Any = gzip.open if path.suffix.lower() in GZIP else open
    try:
        with opener(path, "rt", encoding=encoding, newline=newline) as file:
            if file.read(1) != BOM:
                file.seek(0)
            yield file
    except UnicodeError:
        raise LoraFfnError(
            f"{path} is not {encoding.upper()} text. Save it as UTF-8, or name its encoding with --encoding "
            "(such as cp1252, utf-16 or gb18030)."
        ) from None
    except (OSError, EOFError, zlib.error) as error:
        raise LoraFfnError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None


def unknown_split(name: object, what: str, available: Iterable[str]) -> LoraFfnError:
    return LoraFfnError(f"{name} has {what} {', '.join(available)}. Choose one with --split (or --eval-split).")


def refuse_nul(text: str, path: Path) -> str:
    if "\0" in text:  # UTF-16 without a byte-order mark is valid UTF-8, full of these
        raise LoraFfnError(f"{path} holds NUL characters. Remove them, or if it is UTF-16 pass --encoding utf-16-le.")
    return text


def lines(file: TextIO, path: Path) -> Iterator[str]:
    """Lines with their ends. One over the limit is cut there, and so is never held whole."""
    while line := file.readline(MAX_ROW_CHARACTERS + 1):
        yield refuse_nul(line, path)


def read_document(path: Path, encoding: str) -> Rows:
    """One row, or several if the file is too large for a row."""
    with open_text(path, encoding) as file:
        number = 1
        for text in _sections(lines(file, path)):
            yield f"{path}, from line {number}", {"text": text}
            number += text.count("\n")


def _sections(pieces: Iterator[str]) -> Iterator[str]:
    """Runs of whole lines. A line too long for a row is cut before a space, if it has one."""
    section: list[str] = []
    size = 0
    for line in pieces:
        section.append(line)
        size += len(line)
        if size < SECTION_CHARACTERS:
            continue
        text = "".join(section)
        while len(text) > MAX_ROW_CHARACTERS:
            space = text.rfind(" ", SECTION_CHARACTERS // 2, SECTION_CHARACTERS)
            cut = space if space > 0 else SECTION_CHARACTERS
            yield text[:cut]
            text = text[cut:]
        if text.endswith("\n"):
            yield text
            text = ""
        section, size = [text], len(text)
    if text := "".join(section):
        yield text
