"""Local files to rows. JSON is read here and not by `datasets`, whose loader changes values."""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, islice
from json import JSONDecodeError
from pathlib import Path
from typing import Any, TextIO

from lora_ffn.data.values import MAX_ROW_CHARACTERS, TOO_LARGE, InvalidRow, Rows, parse_json
from lora_ffn.errors import LoraFfnError

SECTION_CHARACTERS = MAX_ROW_CHARACTERS // 2


@contextmanager
def open_text(path: Path, encoding: str, newline: str | None = None) -> Iterator[TextIO]:
    """The text after any byte-order mark. What goes wrong while reading it becomes a `LoraFfnError`."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding=encoding, newline=newline) as file:
            if file.read(1) != "\ufeff":
                file.seek(0)
            yield file
    except UnicodeError:
        raise LoraFfnError(
            f"{path} is not {encoding.upper()} text. Save it as UTF-8, or name its encoding with --encoding "
            "(such as cp1252, utf-16 or gb18030)."
        ) from None
    except (OSError, EOFError, zlib.error) as error:
        raise LoraFfnError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None


def lines(file: TextIO, path: Path) -> Iterator[str]:
    """Lines with their ends. One over the limit is cut there, and so is never held whole."""
    while line := file.readline(MAX_ROW_CHARACTERS + 1):
        if "\0" in line:  # UTF-16 without a byte-order mark is valid UTF-8, full of these
            raise LoraFfnError(
                f"{path} holds NUL characters. Remove them, or if it is UTF-16 pass --encoding utf-16-le."
            )
        yield line


def read_json_lines(path: Path, encoding: str) -> Rows:
    with open_text(path, encoding) as file:
        for number, line in enumerate(lines(file, path), 1):
            if len(line) > MAX_ROW_CHARACTERS:
                while line and not line.endswith("\n"):
                    line = file.readline(MAX_ROW_CHARACTERS)
                yield f"{path}, row {number}", InvalidRow(TOO_LARGE)
            elif not line.isspace():
                yield f"{path}, row {number}", _json_line(line)


def _json_line(line: str) -> Any:
    try:
        return parse_json(line)
    except InvalidRow as error:
        return error
    except ValueError as error:
        cause = f"{error.msg}, column {error.pos + 1}" if isinstance(error, JSONDecodeError) else error
        return InvalidRow(
            f"it is not valid JSON ({cause}). Write one whole object a line, or name the file .json if it is one array."
        )


def read_json(path: Path, encoding: str) -> Rows:
    """An array of rows, bare or as the only array in an object; one row; or a row a line."""
    with open_text(path, encoding) as file:
        text = "".join(lines(file, path))
    try:
        rows = parse_json(text)
    except (ValueError, InvalidRow) as error:
        if isinstance(error, JSONDecodeError) and error.msg == "Extra data":
            yield from read_json_lines(path, encoding)
            return
        raise LoraFfnError(f"{path} cannot be read as JSON: {str(error).rstrip('.')}.") from None
    if isinstance(rows, dict):
        wrapped = [rows[key] for key in ("data", "rows", "examples", "items", "records", "train") if key in rows]
        rows = wrapped[0] if len(wrapped) == 1 and isinstance(wrapped[0], list) else [rows]
    for number, row in enumerate(rows if isinstance(rows, list) else [rows], 1):
        yield f"{path}, row {number}", row


def refuse_columns(rows: Rows, path: Path) -> Rows:
    """A table saved column by column, as pandas does by default, would pass for one row with JSON in each field."""
    top = list(islice(rows, 2))
    if len(top) == 1 and isinstance(fields := top[0][1], dict):
        columns = [list(value.values()) if isinstance(value, dict) else value for value in fields.values()]
        sizes = {len(column) if isinstance(column, list) else 0 for column in columns}
        if len(sizes) == 1 and min(sizes) > 1 and any(isinstance(column[0], str) for column in columns):
            raise LoraFfnError(
                f"{path} holds a list of values for each column, not an object for each row. "
                'From pandas, save it with to_json(orient="records").'
            )
    return chain(top, rows)


def read_document(path: Path, encoding: str) -> Rows:
    """One row, or one for each run of whole lines if the file is too large for a row."""
    with open_text(path, encoding) as file:
        section: list[str] = []
        size, first = 0, 1
        for line in lines(file, path):
            section.append(line)
            size += len(line)
            if size >= SECTION_CHARACTERS:
                yield f"{path}, from line {first}", {"text": "".join(section)}
                section, size, first = [], 0, first + len(section)
        if text := "".join(section):
            yield f"{path}, from line {first}", {"text": text}


def read_parquet(path: Path) -> Rows:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            rows = (row for batch in file.iter_batches(1024) for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                yield f"{path}, row {number}", without_padding(row)
    except (OSError, pyarrow.ArrowException) as error:
        raise LoraFfnError(f"Cannot read {path} as Parquet: {error}") from None


def without_padding(row: dict[str, Any]) -> dict[str, Any]:
    """Arrow gives each message, tool and call the keys of all the others, as nulls. Take those out."""

    def strip(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: strip(item) for key, item in value.items() if item is not None}
        return [strip(item) for item in value] if isinstance(value, list) else value

    return {name: strip(value) if isinstance(value, list) else value for name, value in row.items()}
