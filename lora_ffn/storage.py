"""Writes that a crash or a full disk cannot leave half done."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lora_ffn.errors import LoraFfnError

SCRATCH = ".partial"


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Explain a failure to write under `folder`."""
    try:
        yield
    except Exception as error:
        # tokenizers passes the system's error on as text, in a bare Exception.
        if not isinstance(error, OSError) and "os error" not in str(error):
            raise
        raise LoraFfnError(
            f"Cannot write to {folder}: {error}. Free some space, or choose a writable --output. "
            "Whatever was saved before is intact, and --resume continues from it."
        ) from None


@contextmanager
def scratch(folder: Path) -> Iterator[Path]:
    """An empty folder inside `folder`, removed afterwards. What is renamed out of it appears whole or not at all."""
    path = folder / SCRATCH
    with writing(folder):
        shutil.rmtree(path, ignore_errors=True)
        try:
            path.mkdir(parents=True)
            yield path
        finally:
            shutil.rmtree(path, ignore_errors=True)


def flush(folder: Path) -> None:
    """Get the files onto the disk before a rename promises that they are there."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("r+b") as file:
            os.fsync(file.fileno())


@contextmanager
def atomic_write(folder: Path, last: str | None = None) -> Iterator[Path]:
    """Yield a folder to write into, then move each of its entries into `folder`, ending with the one named `last`."""
    with scratch(folder) as stage:
        yield stage
        flush(stage)
        for path in sorted(stage.iterdir(), key=lambda path: path.name == last):
            path.replace(folder / path.name)


def remove(path: Path) -> None:
    """Delete a file or a folder, if it exists, without ever leaving part of it under its name."""
    if path.exists():
        with scratch(path.parent) as bin_:
            path.rename(bin_ / path.name)
