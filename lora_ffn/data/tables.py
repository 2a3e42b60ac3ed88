"""CSV, TSV and Excel files to rows, cell for cell. Rows are numbered as a spreadsheet shows them."""

import csv
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing
from datetime import date
from itertools import chain, dropwhile
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

from lora_ffn.data.files import lines, open_text
from lora_ffn.data.values import MAX_ROW_CHARACTERS, TOO_LARGE, InvalidRow, Rows, Unreadable, is_blank
from lora_ffn.errors import LoraFfnError


def read_delimited(path: Path, encoding: str) -> Rows:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    with open_text(path, encoding, newline="") as file:
        yield from _table(str(path), _records(lines(file, path), path))


def _records(text: Iterator[str], path: Path) -> Iterator[list[str]]:
    top = []
    for line in text:
        top.append(line)
        if not line.isspace():
            break
    # The header decides, because the cells below it are prose, full of commas and semicolons.
    header = re.sub(r'"[^"]*"', "", "".join(top))
    delimiter = max("\t,;|" if ".tsv" in path.name.lower() else ",;\t|", key=header.count)
    spaced = 0 < header.count(delimiter) == header.count(delimiter + " ") and not header.startswith(" ")
    number = 1
    try:
        for cells in csv.reader(chain(top, text), delimiter=delimiter, skipinitialspace=spaced, strict=True):
            if sum(map(len, cells)) >= MAX_ROW_CHARACTERS:
                raise LoraFfnError(f"{path}, row {number}: {TOO_LARGE}")
            yield cells
            number += 1
    except csv.Error as error:  # where the next row starts is now unknown, so this one cannot be skipped
        raise LoraFfnError(
            f"{path}, row {number}: a quote is unbalanced or a cell is too large ({error}). "
            'Put the whole cell in quotes, and double the quotes inside it: "say ""hi""".'
        ) from None


def _table(name: str, records: Iterable[list[Any]], *, ragged: bool = False) -> Rows:
    """Name each record's cells by the first record. `ragged` records may leave out blank cells at their end."""
    filled = ((number, cells) for number, cells in enumerate(records, 1) if not all(map(is_blank, cells)))
    header_number, header_cells = next(filled, (0, []))
    header = [str(cell).strip() for cell in header_cells]
    named = [column for column in header if column]
    if repeated := [column for column, count in Counter(named).items() if count > 1]:
        raise LoraFfnError(f'{name}, row {header_number}: two columns are named "{repeated[0]}". Rename one.')
    for count, (number, cells) in enumerate(filled):
        if ragged:
            cells += [""] * (len(header) - len(cells))
        place = f"{name}, row {number}"
        # A first column without a name is the index that pandas and R write.
        stray = any(not is_blank(cell) for column, cell in zip(header[1:], cells[1:], strict=False) if not column)
        if count == 0 and len(named) == 1 and (stray or len(cells) > len(header)):
            raise LoraFfnError(
                f'{place} has more cells than the header, "{named[0][:80]}". If row {header_number} is a title, '
                "delete it: the column names must come first. Otherwise put quotes around cells that hold a comma."
            )
        if len(cells) != len(header) or stray:
            problem = f"it has {len(cells)} cells and the header names {len(named)}."
            yield place, InvalidRow(f"{problem} Give each column one cell, quoted if it holds a comma or line break.")
        elif cells == header_cells:
            yield place, InvalidRow("it repeats the header. Delete it.")
        else:
            yield place, {column: cell for column, cell in zip(header, cells, strict=True) if column}


def read_workbook(path: Path, sheet_name: str | None) -> Rows:
    import openpyxl

    try:
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which hold no text
            workbook = openpyxl.load_workbook(path, read_only=True, data_only=True)
        with closing(workbook):
            for sheet in workbook.worksheets:
                sheet.reset_dimensions()  # some programs store a wrong size, which would hide rows
            sheet = _choose_sheet(workbook.worksheets, sheet_name, path)
            records = ([*dropwhile(is_blank, map(_shown, row[::-1]))][::-1] for row in sheet.iter_rows())
            yield from _table(f'{path}, sheet "{sheet.title}"', records, ragged=True)
    except (OSError, BadZipFile, KeyError, ValueError, SyntaxError) as error:
        raise LoraFfnError(f"Cannot read {path} as a workbook ({error}). Save it again as .xlsx or CSV.") from None


def _choose_sheet(sheets: list[Any], name: str | None, path: Path) -> Any:
    if name is None:
        chosen = [s for s in sheets if s.sheet_state == "visible" and any(map(any, s.values))] or sheets[:1]
    else:
        chosen = [sheet for sheet in sheets if sheet.title.casefold() == name.casefold()]
    if len(chosen) != 1:
        titles = ", ".join(f'"{sheet.title}"' for sheet in sheets)
        raise LoraFfnError(f"{path} has the sheets {titles}. Choose one with --split (or --eval-split).")
    return chosen[0]


def _shown(cell: Any) -> str | Unreadable:
    """The text that a cell shows, where that is the same in every locale."""
    from openpyxl.utils.escape import unescape

    value = cell.value
    if value is None:
        return ""
    if cell.data_type == "e":
        return Unreadable(f"holds the spreadsheet error {value}. Correct the formula.")
    if isinstance(value, str):
        return unescape(value)
    if isinstance(value, bool):
        return str(value).upper()
    style = cell.number_format.replace("\\", "")
    if isinstance(value, date) and style.lower() == "yyyy-mm-dd":
        return f"{value:%Y-%m-%d}"
    if isinstance(value, int | float):
        if style in ("General", "@"):
            return str(value) if isinstance(value, int) else f"{value:.15g}"
        if re.fullmatch(r"0+(\.0+)?", style):
            return f"{value:0{len(style) + (value < 0)}.{len(style.partition('.')[2])}f}"
    return Unreadable(f'is stored as {value} in the format "{style}", not as text. Save the sheet as CSV UTF-8.')
