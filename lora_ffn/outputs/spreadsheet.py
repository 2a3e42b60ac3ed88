"""CSV files whose text stays text when a spreadsheet opens them."""

import csv
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any


def _cell(value: Any) -> Any:
    # Quoting does not stop a spreadsheet from running a formula; a leading apostrophe does.
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value


def write_csv(path: str | Path, rows: Iterable[Mapping[str, Any]]) -> None:
    """Writes UTF-8 with the byte-order mark that Excel needs. The columns are the keys of all rows."""
    table = [{_cell(name): _cell(value) for name, value in row.items()} for row in rows]
    with open(path, "w", encoding="utf-8-sig", newline="") as file:
        # Text is always quoted, so that a spreadsheet that splits at semicolons cannot start a new cell inside it.
        writer = csv.DictWriter(file, list({name: None for row in table for name in row}), quoting=csv.QUOTE_NONNUMERIC)
        writer.writeheader()
        writer.writerows(table)
