"""CSV and TSV files to rows, cell for cell, and the header of any table. Rows are numbered as in a spreadsheet."""

import csv
import re
from collections.abc import Iterable, Iterator, Set
from itertools import chain, islice
from pathlib import Path
from typing import Any

from lora_ffn.data.columns import KNOWN_COLUMNS, plain_name
from lora_ffn.data.read.files import kind_of, lines, open_text
from lora_ffn.data.values import MAX_ROW_CHARACTERS, TOO_LARGE, InvalidRow, Rows, is_blank, repeated
from lora_ffn.errors import LoraFfnError

MAX_TITLE_ROWS = 50
_SENTENCE_OR_NUMBER = re.compile(r".*[.?!。？！]|(\S+\s+){4}.*|-?\d+", re.DOTALL)


def header_index(records: Iterable[list[Any]], named: Set[str]) -> int | None:
    """The first record with column names that are known or `named`. What stands above it is a title or a comment."""
    only_titles = True
    for index, cells in enumerate(islice(records, MAX_TITLE_ROWS)):
        filled = [cell.strip() for cell in cells if isinstance(cell, str) and cell.strip()]
        known = sum(plain_name(cell) in KNOWN_COLUMNS | named for cell in filled if len(cell) < 1000)
        if filled and filled[0].startswith("#") and filled[0] != "#" and plain_name(filled[0]) not in named:
            continue
        # Below a row of several cells, one known name is more likely a value than a header.
        if known > 1 or (known and only_titles):
            return index
        only_titles &= len(filled) < 2
    return None


def read_delimited(path: Path, encoding: str, named: Set[str]) -> Rows:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    with open_text(path, encoding, newline="") as file:
        yield from read_table(str(path), _records(lines(file, path), path, named), named)


def _dialect(header: str, delimiters: str) -> dict[str, Any]:
    """The header decides, because the cells below it are prose, full of commas and semicolons."""
    header = re.sub(r'"[^"]*"', "", header)
    delimiter = max(delimiters, key=header.count)
    spaced = 0 < header.count(delimiter) == header.count(delimiter + " ") and not header.startswith(" ")
    return {"delimiter": delimiter, "skipinitialspace": spaced}


def _records(text: Iterator[str], path: Path, named: Set[str]) -> Iterator[list[str]]:
    """A title is free text, whose quotes need not balance, so its lines are given as empty records."""
    delimiters = ",;\t|" if kind_of(path) == ".csv" else "\t,;|"
    first = next(text, "")
    if declared := re.fullmatch(r'"?sep=(.)"?[,;\t]*\s*', first, re.IGNORECASE):  # Excel shows no row for this line
        delimiters, first = declared[1], next(text, "")
    top: list[str] = []

    def opening() -> Iterator[list[str]]:
        for line in chain([first], text):
            top.append(line)
            yield next(csv.reader([line[:100_000]], **_dialect(line, delimiters)), [])
            if len(line) > MAX_ROW_CHARACTERS:
                return

    start = header_index(opening(), named) or 0
    yield from ([] for _ in range(start))
    dialect = _dialect(next(filter(str.strip, top[start:]), ""), delimiters)
    number = start + 1
    try:
        for cells in csv.reader(chain(top[start:], text), strict=True, **dialect):
            if sum(map(len, cells)) >= MAX_ROW_CHARACTERS:
                raise LoraFfnError(f"{path}, row {number}: {TOO_LARGE}")
            yield cells
            number += 1
    except csv.Error as error:  # where the next row starts is now unknown, so this one cannot be skipped
        raise LoraFfnError(
            f"{path}, row {number}: a quote is unbalanced or a cell is too large ({error}). "
            'Put the whole cell in quotes, and double the quotes inside it: "say ""hi""".'
        ) from None


def read_table(name: str, records: Iterator[list[Any]], named: Set[str], *, ragged: bool = False) -> Rows:
    """Name each record's cells by the header. `ragged` records may leave out blank cells at their end."""
    filled: Iterator[tuple[int, list[Any]]] = (
        (number, cells) for number, cells in enumerate(records, 1) if not all(map(is_blank, cells))
    )
    top = list(islice(filled, MAX_TITLE_ROWS))
    start = header_index((cells for _, cells in top), named)
    filled = chain(top[start:], filled)
    header_number, header_cells = next(filled, (0, []))
    header = [str(cell).strip() for cell in header_cells]
    columns = [column for column in header if column]
    if start is None and not named and any(map(_SENTENCE_OR_NUMBER.fullmatch, columns)):
        raise LoraFfnError(
            f'{name} seems to have no header: row {header_number} begins "{columns[0][:80]}". Add a first row that '
            'names the columns, such as "prompt" and "completion". If that row does name them, pass --prompt-column '
            "and --completion-column."
        )
    if twice := repeated(columns):
        raise LoraFfnError(f'{name}, row {header_number}: two columns are named "{twice[0]}". Rename one.')
    for count, (number, cells) in enumerate(filled):
        if ragged:
            cells += [""] * (len(header) - len(cells))
        place = f"{name}, row {number}"
        # A first column without a name is the index that pandas and R write.
        stray = any(not is_blank(cell) for column, cell in zip(header[1:], cells[1:], strict=False) if not column)
        if count == 0 and len(columns) == 1 and (stray or len(cells) > len(header)):
            raise LoraFfnError(
                f'{place} has more cells than the header, "{columns[0][:80]}". If row {header_number} is a title, '
                "delete it, or name the columns (--prompt-column and --completion-column). "
                "Otherwise put quotes around cells that hold a comma."
            )
        if len(cells) != len(header) or stray:
            problem = (
                f'it has {len(cells)} cells and the header names {len(columns)}. It begins "{str(cells[0])[:30]}".'
            )
            yield place, InvalidRow(f"{problem} Give each column one cell, quoted if it holds a comma or line break.")
        elif cells == header_cells:
            yield place, InvalidRow("it repeats the header. Delete it.")
        else:
            yield place, {column: cell for column, cell in zip(header, cells, strict=True) if column}
