"""The token cache: a corpus is built once for a key, however many processes ask at once, and checked at each use.

An entry is the folder KEY. Whoever builds, checks or removes it holds KEY.lock, and each user holds a KEY.*.lock of
its own for as long as it has the entry. A killed process holds nothing.
"""

import hashlib
import os
import re
import shutil
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from uuid import uuid4

from filelock import FileLock

from lora_ffn.data.corpus import FILES, SUMMARY
from lora_ffn.errors import LoraFfnError
from lora_ffn.storage import SCRATCH, WriteError, atomic_write, remove

DEFAULT_GB = 10
CHECKSUMS = "checksums"  # written last; its time is that of the entry's last use
_NAME = re.compile(r"([0-9a-f]{32})(?:\.partial|(?:\.[0-9a-f]{32})?\.lock)?")


def cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "lora_ffn"
    return Path(os.environ.get("LORA_FFN_CACHE") or default).expanduser()


def _size_limit() -> float:
    text = os.environ.get("LORA_FFN_CACHE_GB") or DEFAULT_GB
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 1e9
    raise LoraFfnError(f'LORA_FFN_CACHE_GB cannot be "{text}". Give the size of the token cache in GB, such as 2.5.')


@cache
def _code_digest() -> bytes:
    """Of this package's source, so that no release reads what another one wrote."""
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))).digest()


class Entry:
    """A folder that stays in the cache for as long as this object lives. Made while the entry's lock is held."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        with suppress(OSError):  # a read-only cache loses no entries
            lock = FileLock(folder.with_suffix(f".{uuid4().hex}.lock"), thread_local=False)
            lock.acquire()
            weakref.finalize(self, lock.release)
            os.utime(folder / CHECKSUMS)


def cached_entry(key: Iterable[str], build: Callable[[Path], None]) -> Entry:
    """The entry for `key`, built anew if it is missing or differs in any way from what was written."""
    digest = hashlib.sha256(_code_digest())
    for part in key:
        digest.update(hashlib.sha256(part.encode(errors="backslashreplace")).digest())
    folder, limit = cache_root() / digest.hexdigest()[:32], _size_limit()
    if not os.access(folder.parent, os.W_OK) and _is_intact(folder):
        return Entry(folder)
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not _is_intact(folder):
                remove(folder)
                folder.mkdir(mode=0o700)  # it holds the user's text
                with atomic_write(folder, last=CHECKSUMS) as stage:
                    build(stage)
                    (stage / CHECKSUMS).write_bytes(_checksums(stage, folder.name))
            entry = Entry(folder)
        _prune(folder.parent, limit)
    except (OSError, WriteError) as error:
        cause = error if isinstance(error, OSError) else error.__context__
        raise LoraFfnError(
            f"Cannot write the token cache in {cache_root()}: {getattr(cause, 'strerror', None) or cause}. "
            "Free some space, or set LORA_FFN_CACHE to another folder."
        ) from None
    return entry


def _checksums(folder: Path, key: str) -> bytes:
    lines = [key]
    for name in (*FILES, SUMMARY):
        with (folder / name).open("rb") as file:
            lines.append(f"{hashlib.file_digest(file, 'sha256').hexdigest()} {name}")
    return "\n".join(lines).encode()


def _is_intact(folder: Path) -> bool:
    try:
        return (folder / CHECKSUMS).read_bytes() == _checksums(folder, folder.name)
    except OSError:
        return False


def _prune(root: Path, limit: float) -> None:
    """Remove what stopped processes left behind, then the least recently used entries past `limit` bytes."""
    names = defaultdict(list)
    for name in os.listdir(root):
        if match := _NAME.fullmatch(name):
            names[match[1]].append(name)
    usage = {key: _usage(root / key) for key in names}
    total = sum(size for _, size in usage.values())
    for key in sorted(names, key=usage.__getitem__):
        used, size = usage[key]
        evict = total > limit or not used
        if not evict and len(names[key]) <= 2:  # the folder and its lock
            continue
        with suppress(OSError), FileLock(lock := root / f"{key}.lock", timeout=0):  # a held lock raises an OSError
            for user in root.glob(f"{key}.*.lock"):
                with suppress(OSError), FileLock(user, timeout=0):
                    user.unlink()
            _remove_own(root / f"{key}.partial")
            if evict and _usage(root / key)[0] == used and not any(root.glob(f"{key}.*.lock")):
                _remove_own(root / key)
                total -= size
                lock.unlink()


def _usage(folder: Path) -> tuple[float, int]:
    """When an entry was last used, and its bytes. Zero for one that is not complete."""
    try:
        return (folder / CHECKSUMS).stat().st_mtime, sum(file.stat().st_size for file in os.scandir(folder))
    except OSError:
        return 0, 0


def _remove_own(folder: Path) -> None:
    """LORA_FFN_CACHE may name a folder that other programs also keep digests in."""
    own = (*FILES, SUMMARY, CHECKSUMS)
    if folder.is_dir() and all(name in own or name.startswith(SCRATCH) for name in os.listdir(folder)):
        shutil.rmtree(folder)
