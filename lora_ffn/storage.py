"""Writes that a crash, a full disk or a second writer cannot leave half done, and reads that name a damaged file."""

import json
import os
import secrets
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from lora_ffn.errors import LoraFfnError
from lora_ffn.signals import unwinding_on_sigterm

LOCK = ".lock"
SCRATCH = ".lora_ffn-partial-"


class WriteError(LoraFfnError):
    """The disk is full, or the place is not writable."""


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Explain a failure to write to `path`."""
    try:
        yield
    except Exception as error:
        # tokenizers and safetensors pass the system's error on as text, in exceptions of their own.
        if isinstance(error, LoraFfnError) or not (isinstance(error, OSError) or "os error" in str(error)):
            raise
        raise WriteError(
            f"Cannot write to {path}: {getattr(error, 'strerror', None) or error}. "
            "Free some space, or choose a place that is writable. Whatever was saved before is intact."
        ) from None


@contextmanager
def reading(path: Path, fix: str = "Restore it from a copy or from a checkpoint.") -> Iterator[None]:
    """Blame `path` for a failure in the block. Parsers raise every kind of exception on a damaged file."""
    try:
        yield
    except Exception as error:
        problem = f"is damaged: {' '.join(str(error).split())[:200].rstrip('.')}" if path.exists() else "is missing"
        raise LoraFfnError(f"{path} {problem}. {fix}") from None


def parse_json(path: Path, *keys: str) -> dict[str, Any]:
    """A JSON object with these keys. For use while `reading`."""
    values = json.loads(path.read_bytes())
    if not isinstance(values, dict):
        raise ValueError("it holds no JSON object")
    if missing := [key for key in keys if key not in values]:
        raise ValueError(f'it has no "{missing[0]}"')
    return values


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def real_path(path: str | Path) -> Path:
    """Where a write to `path` lands. Unlike `Path.resolve` before Python 3.13, it takes a loop of links."""
    return Path(os.path.realpath(os.path.expanduser(path)))


def check_writable(path: Path) -> None:
    """Try a small write where `path` will be, so that a read-only or full disk shows before the work."""
    real = real_path(path)
    with writing(path):
        if real.exists() and not os.access(real, os.W_OK):
            raise PermissionError("it is read-only")
        nearest = next(filter(os.path.lexists, [real, *real.parents][real.is_file() :]))
        with tempfile.TemporaryFile(dir=nearest, buffering=0) as file:
            file.write(b"\0")


@contextmanager
def claimed(folder: Path, *, new: bool = False, name: Path | None = None) -> Iterator[None]:
    """Create `folder` and hold it against other writers. If it is `new` or was not there, and stays empty, it goes.

    `name` is what errors call it.
    """
    name = name or folder
    with ExitStack() as undo:
        with writing(name):
            if new or not folder.exists():
                undo.callback(_remove_if_empty, folder)
            folder.mkdir(parents=True, exist_ok=True)
            try:
                undo.enter_context(FileLock(folder / LOCK, timeout=0))
            except Timeout:
                raise LoraFfnError(f"Another run is writing to {name}. Let it end, or choose another output.") from None
        try:
            clear_scratch(folder)
            yield
        finally:
            with suppress(OSError):  # Windows cannot remove an open file, and filelock does it there
                (folder / LOCK).unlink()


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def clear_scratch(folder: Path) -> None:
    """Remove what killed writers left in `folder`. Only for the process that holds it."""
    for path in folder.glob(f"{SCRATCH}*"):
        shutil.rmtree(path, ignore_errors=True)


@contextmanager
def _scratch(folder: Path) -> Iterator[Path]:
    path = folder / f"{SCRATCH}{secrets.token_hex(8)}"
    try:
        path.mkdir(parents=True)
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)


@contextmanager
def atomic_write(folder: Path, last: str | None = None, *, stage_in: Path | None = None) -> Iterator[Path]:
    """Yield a folder to write into, then move each of its entries into `folder`, ending with the one named `last`.

    Each entry, file or folder, appears whole or not at all. `stage_in` must be on the file system of `folder`.
    """
    with writing(folder), _scratch(stage_in or folder) as stage:
        yield stage
        for path in filter(Path.is_file, stage.rglob("*")):
            with path.open("r+b") as file:  # onto the disk, before a rename promises that it is there
                os.fsync(file.fileno())
        for path in sorted(stage.iterdir(), key=lambda path: path.name == last):
            path.replace(folder / path.name)


@contextmanager
def new_path(path: Path, *, overwrite: bool = False) -> Iterator[Path]:
    """Yield where to write the file or folder that then becomes `path`, in one step and for one writer at a time."""
    real = real_path(path)
    # Named after its target, so that it is the lock too, and the next writer clears what a killed one left.
    beside = real.with_name(f".{real.name[:40]}-{zlib.crc32(os.fsencode(real.name)):08x}.partial")
    with unwinding_on_sigterm(), claimed(beside, new=True, name=path):
        if real.exists() and not overwrite:
            raise LoraFfnError(f"Another command has written {path} in the meantime. Choose another name.")
        with atomic_write(real.parent, stage_in=beside) as stage, writing(path):
            yield stage / real.name
            if real.exists():
                shutil.copymode(real, stage / real.name)


def check_empty(folder: Path) -> None:
    if folder.exists() and (
        not folder.is_dir() or any(path.name != LOCK and not path.name.startswith(SCRATCH) for path in folder.iterdir())
    ):
        raise LoraFfnError(f"{folder} exists and is not an empty folder. Give --output a new or empty one.")


@contextmanager
def new_folder(folder: Path, last: str) -> Iterator[Path]:
    """Yield where to write the files of the new or empty `folder`, which does not load without the one named `last`."""
    with ExitStack() as stack:
        if folder.exists():  # it may be a mount point or someone's working directory, so it is filled, not replaced
            stack.enter_context(unwinding_on_sigterm())
            stack.enter_context(claimed(folder))
            check_empty(folder)
            draft = stack.enter_context(atomic_write(folder, last))
        else:
            draft = stack.enter_context(new_path(folder))
            draft.mkdir()
        yield draft
        for path in filter(Path.is_file, draft.rglob("*")):  # safetensors lets only the owner read its files
            shutil.copymode(draft / last, path)


def remove(path: Path) -> None:
    """Delete a file or a folder, if it exists, without ever leaving part of it under its name."""
    if path.exists():
        with writing(path), _scratch(path.parent) as bin_:
            path.rename(bin_ / path.name)
