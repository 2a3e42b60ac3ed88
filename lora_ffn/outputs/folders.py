"""Choose and claim the --output of a run or a study."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from lora_ffn.config.train import RunOptions
from lora_ffn.errors import LoraFfnError
from lora_ffn.storage import WriteError, check_writable, claimed, writing

RUNS = Path("runs")


@dataclass(frozen=True)
class FolderKind:
    noun: str
    holds_one: Callable[[Path], bool]
    taken: tuple[str, ...]
    """A folder that holds no such thing must hold none of these names."""


@contextmanager
def claimed_output(
    config: RunOptions, kind: FolderKind, stem: str, latest: Callable[[], Path | None]
) -> Iterator[Path]:
    """Hold --output against other writers: by default the `latest` folder to resume, or else a new runs/STEM-N."""
    if config.resume and config.overwrite:
        raise LoraFfnError(f"--resume continues a {kind.noun} and --overwrite replaces it. Pass only one of them.")
    chosen = Path(config.output).expanduser() if config.output else latest() if config.resume else None
    folder = chosen or _new_folder(stem)
    with claimed(folder, new=chosen is None):
        check_writable(folder)
        _check_vacant(folder, config, kind)
        try:
            yield folder
        except WriteError as error:
            raise WriteError(f"{error} --resume continues from it.") from None


def numbered_folders(stem: str) -> dict[Path, int]:
    return {path: int(end) for path in RUNS.glob(f"{stem}-*") if (end := path.name[len(stem) + 1 :]).isdecimal()}


def _new_folder(stem: str) -> Path:
    with writing(RUNS):
        RUNS.mkdir(exist_ok=True)
        folders = (RUNS / f"{stem}-{number}" for number in count(max(numbered_folders(stem).values(), default=0) + 1))
        return next(filter(_created, folders))


def _created(folder: Path) -> bool:
    """Of several commands that start together, only one gets each name."""
    with suppress(FileExistsError):
        folder.mkdir()
        return True
    return False


def _check_vacant(folder: Path, config: RunOptions, kind: FolderKind) -> None:
    if not kind.holds_one(folder):
        if taken := [name for name in kind.taken if (folder / name).exists()]:
            raise LoraFfnError(
                f"{folder} is not a {kind.noun} folder, and already holds {taken[0]}. Choose another --output."
            )
    elif not (config.resume or config.overwrite):
        raise LoraFfnError(
            f"{folder} already holds a {kind.noun}. Pass --resume to continue it or --overwrite to replace it, "
            "or choose another --output."
        )
