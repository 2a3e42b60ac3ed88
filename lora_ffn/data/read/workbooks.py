"""Excel sheets to rows, with each cell as it is shown."""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Set
from contextlib import closing
from dataclasses import dataclass, field
from datetime import date
from decimal import ROUND_HALF_UP, Decimal, localcontext
from itertools import dropwhile, islice
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile
from zlib import error as ZlibError

from lora_ffn.data.read.files import unknown_split
from lora_ffn.data.read.tables import MAX_TITLE_ROWS, header_index, read_table
from lora_ffn.data.values import MAX_ROW_CHARACTERS, TOO_LARGE, Rows, Unreadable, is_blank
from lora_ffn.errors import LoraFfnError

MAX_ROW_BYTES = 4 * MAX_ROW_CHARACTERS
_ROW_OR_STRING = re.compile(rb"<(?:\w+:)?(?:row|si)[\s>]")
_FORMULA = re.compile(rb"<(?:\w+:)?f[\s>/]")
_MERGED = re.compile(rb'mergeCell ref="(\w+:\w+)"')
_UNCALCULATED = Unreadable(
    "holds a formula with no stored result. Open the workbook in a spreadsheet program and save it."
)


@dataclass
class _Survey:
    """What openpyxl does not tell about a workbook that it streams."""

    has_formulas: bool = False
    stale: bool = False
    """The stored results of formulas await calculation."""
    merged: dict[str, set[bytes]] = field(default_factory=dict)
    """The merged ranges in each part of the archive."""


def read_workbook(path: Path, sheet_name: str | None, named: Set[str]) -> Rows:
    try:
        survey = _survey(path)
        with closing(_open(path, data_only=True)) as workbook:
            sheet = _choose_sheet(workbook.worksheets, sheet_name, path, named)
            rows = _calculated(sheet, path, survey.stale) if survey.has_formulas else _cells(sheet)
            rows = _unmerged(rows, survey.merged.get(sheet._worksheet_path, set()))
            records = ([*dropwhile(is_blank, reversed(row))][::-1] for row in rows)
            yield from read_table(f'{path}, sheet "{sheet.title}"', records, named, ragged=True)
    except (OSError, BadZipFile, ZlibError, KeyError, ValueError, SyntaxError) as error:
        raise LoraFfnError(f"Cannot read {path} as a workbook ({error}). Save it again as .xlsx or CSV.") from None


def _survey(path: Path) -> _Survey:
    """A row over the limit is refused here, because openpyxl would unpack it whole."""
    survey = _Survey()
    with ZipFile(path) as archive:
        for name in archive.namelist():
            if not re.search(r"(worksheets/[^/]+|sharedStrings|workbook)\.xml$", name):
                continue
            with archive.open(name) as member:
                chunk, since_row = b"", 0
                while more := member.read(2**20):
                    chunk = chunk[-64:] + more  # a tag may span two reads
                    since_row = 0 if _ROW_OR_STRING.search(chunk) else since_row + len(more)
                    if since_row > MAX_ROW_BYTES:
                        raise LoraFfnError(f"{path} holds a row that is too large: {TOO_LARGE}")
                    survey.has_formulas |= bool(_FORMULA.search(chunk))
                    survey.stale |= b'fullCalcOnLoad="1"' in chunk
                    survey.merged.setdefault(name, set()).update(_MERGED.findall(chunk))
    return survey


def _open(path: Path, *, data_only: bool) -> Any:
    import openpyxl

    with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which hold no text
        workbook = openpyxl.load_workbook(path, read_only=True, data_only=data_only)
    for sheet in workbook.worksheets:
        sheet.reset_dimensions()  # some programs store a wrong size, which would hide rows
    return workbook


def _cells(sheet: Any) -> Iterator[list[str | Unreadable]]:
    return (list(map(_shown, row)) for row in sheet.rows)


def _unmerged(rows: Iterator[list[Any]], ranges: Set[bytes]) -> Iterator[list[Any]]:
    """A cell that is merged down a column is shown in each of its rows, but stored only in the first."""
    from openpyxl.utils import range_boundaries

    starts = defaultdict(list)
    for left, top, _, bottom in (range_boundaries(cells.decode()) for cells in ranges):
        starts[top].append((left - 1, bottom))
    spanning: list[tuple[int, int, Any]] = []
    for number, row in enumerate(rows, 1):
        spanning = [span for span in spanning if span[1] >= number]
        for column, _, value in spanning if not all(map(is_blank, row)) else ():
            row += [""] * (column + 1 - len(row))
            row[column] = value
        spanning += [(column, bottom, row[column]) for column, bottom in starts.get(number, ()) if column < len(row)]
        yield row


def _is_notes(sheet: Any, named: Set[str]) -> bool:
    """Lines of text with no column names, as on a "Read me" sheet."""
    top = list(islice(_cells(sheet), MAX_TITLE_ROWS))
    return header_index(top, named) is None and all(sum(not is_blank(cell) for cell in row) < 2 for row in top)


def _calculated(sheet: Any, path: Path, stale: bool) -> Iterator[list[str | Unreadable]]:
    """openpyxl gives a cell's formula or its result, never both, so the sheet is read twice in step."""

    def shown(result: Any, source: Any) -> str | Unreadable:
        # Libraries that write formulas store nothing for the result, or 0. An empty text has the type "str".
        missing = result.data_type == "n" and (result.value is None or (stale and result.value == 0))
        return _UNCALCULATED if source.data_type == "f" and missing else _shown(result)

    with closing(_open(path, data_only=False)) as formulas:
        for results, sources in zip(sheet.rows, formulas[sheet.title].rows, strict=True):
            yield list(map(shown, results, sources))


def _choose_sheet(sheets: list[Any], name: str | None, path: Path, named: Set[str]) -> Any:
    if name is None:
        chosen = [s for s in sheets if s.sheet_state == "visible" and any(map(any, s.values))] or sheets[:1]
        chosen = [sheet for sheet in chosen if not _is_notes(sheet, named)] or chosen
    else:
        chosen = [sheet for sheet in sheets if sheet.title.casefold() == name.casefold()]
    if len(chosen) != 1:
        raise unknown_split(path, "the sheets", (f'"{sheet.title}"' for sheet in sheets))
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
            if isinstance(value, int):
                return str(value)
            return f"{Decimal(f'{value:.15g}'):f}" if 1e-9 <= abs(value) < 1 else f"{value:.15g}"
        if re.fullmatch(r"0+(\.0+)?", style):
            with localcontext(rounding=ROUND_HALF_UP):  # spreadsheets round the 15 digits that they keep
                digits = f"{abs(Decimal(f'{value:.15g}')):0{len(style)}.{len(style.partition('.')[2])}f}"
            return f"-{digits}" if value < 0 and float(digits) else digits
    return Unreadable(f'is stored as {value} in the format "{style}", not as text. Save the sheet as CSV UTF-8.')
