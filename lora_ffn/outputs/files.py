"""Check where a result will go before the work, and write it there afterwards."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lora_ffn.config.base import Options
from lora_ffn.errors import LoraFfnError
from lora_ffn.outputs.inputs import check_inputs_survive
from lora_ffn.outputs.spreadsheet import write_csv
from lora_ffn.runs.record import RunRecord
from lora_ffn.storage import check_writable, new_path


def check_file(path: Path, flag: str, options: Options, run: RunRecord | None, *, overwrite: bool) -> None:
    if path.exists() and not path.is_file():
        raise LoraFfnError(f"{path} is not an ordinary file. Give {flag} another name.")
    check_inputs_survive([path], flag, options, run)
    if path.exists() and not overwrite:
        raise LoraFfnError(f"{path} already exists. Give {flag} another name, or pass --overwrite.")
    check_writable(path)


def check_table(name: str, flag: str, options: Options, run: RunRecord | None, *, overwrite: bool) -> None:
    if Path(name).suffix.lower() not in (".jsonl", ".csv"):
        raise LoraFfnError(f"{flag} must name a .jsonl or .csv file, and {name} is neither.")
    check_file(Path(name), flag, options, run, overwrite=overwrite)


def write_table(name: str, rows: Sequence[Mapping[str, Any]], *, overwrite: bool) -> None:
    with new_path(Path(name), overwrite=overwrite) as draft:
        if Path(name).suffix.lower() == ".csv":
            write_csv(draft, [{key: _joined(value) for key, value in row.items()} for row in rows])
        else:
            draft.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")


def _joined(value: Any) -> Any:
    return "\n".join(value) if isinstance(value, list) else value
