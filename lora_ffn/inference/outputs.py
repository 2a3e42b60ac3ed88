"""Write results without touching anything that is already there."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from lora_ffn.errors import LoraFfnError
from lora_ffn.inference.spreadsheet import write_csv


def check_table(name: str, flag: str, overwrite: bool, inputs: Sequence[str]) -> None:
    """Called before the work, so that none is lost to a bad file name."""
    path = Path(name)
    if path.suffix.lower() not in (".jsonl", ".csv") or path.is_dir():
        raise LoraFfnError(f"{flag} must name a .jsonl or .csv file, and {path} is neither.")
    if path.exists():
        if any(Path(source).exists() and path.samefile(source) for source in inputs):
            raise LoraFfnError(f"{path} is the data. Give {flag} another name.")
        if not overwrite:
            raise LoraFfnError(f"{path} exists. Give {flag} another name, or pass --overwrite.")
    path.parent.mkdir(parents=True, exist_ok=True)


def write_table(name: str, rows: Sequence[Mapping[str, Any]]) -> None:
    if name.lower().endswith(".csv"):
        write_csv(name, [{key: _joined(value) for key, value in row.items()} for row in rows])
    else:
        Path(name).write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")


def _joined(value: Any) -> Any:
    return "\n".join(value) if isinstance(value, list) else value


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def check_empty(name: str) -> None:
    path = Path(name)
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise LoraFfnError(f"{path} exists and is not an empty folder. Give --output a new or empty one.")


@contextmanager
def new_folder(name: str) -> Iterator[Path]:
    """An empty folder for files. If the block fails they are removed, so that no half-written model is left."""
    check_empty(name)
    path = Path(name)
    path.mkdir(parents=True, exist_ok=True)
    try:
        yield path
    except BaseException as error:
        for file in filter(Path.is_file, list(path.rglob("*"))):
            file.unlink()
        if isinstance(error, OSError | SafetensorError):
            raise LoraFfnError(f"Cannot write {path}: {error}") from error
        raise
