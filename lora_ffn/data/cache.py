"""Folders that are built once for a key, however many processes ask at once."""

import hashlib
import os
import shutil
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path

from filelock import FileLock

from lora_ffn.errors import LoraFfnError


def cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "lora_ffn"
    return Path(os.environ.get("LORA_FFN_CACHE") or default).expanduser()


@cache
def _code_digest() -> bytes:
    """Of this package's source, so that no release reads what another one wrote."""
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))).digest()


def cached_folder(key: Iterable[str], build: Callable[[Path], None]) -> Path:
    """The folder for `key`. It is built under another name, so one that exists is complete."""
    digest = hashlib.sha256(_code_digest())
    for part in key:
        digest.update(hashlib.sha256(part.encode(errors="backslashreplace")).digest())
    folder = cache_root() / digest.hexdigest()[:32]
    partial = folder.with_suffix(".partial")
    if os.path.isdir(folder):
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not folder.is_dir():
                try:
                    partial.mkdir(mode=0o700, exist_ok=True)  # it holds the user's text
                    build(partial)
                    partial.rename(folder)
                finally:
                    shutil.rmtree(partial, ignore_errors=True)
    except OSError as error:
        raise LoraFfnError(
            f"Cannot write the token cache in {folder.parent}: {error.strerror or error}. "
            "Free some space, or set LORA_FFN_CACHE to another folder."
        ) from None
    return folder
