"""Which files of a folder, or of those that a pattern matches, hold the rows."""

import glob
import os
import re
from collections.abc import Iterable, Set
from functools import cache
from itertools import takewhile
from pathlib import Path

from lora_ffn.config.data import SourceOptions
from lora_ffn.data.read.files import DOCUMENTS, KINDS, kind_of
from lora_ffn.data.read.json_files import holds_settings
from lora_ffn.errors import LoraFfnError
from lora_ffn.runs.record import RECORD

HELD_OUT_SPLITS = ("validation", "valid", "val", "dev", "eval", "evaluation", "test")
MAX_SETTINGS_BYTES = 1_000_000
# What a run or a study writes, for when its folder is the data's folder itself.
_OUTPUTS = re.compile(
    r"(run|study|adapter_config|generation_config|tokenizer(_config)?|special_tokens_map|added_tokens)\.json|"
    r"metrics\.jsonl|results\.(csv|json)|vocab\.(json|txt)|merges\.txt|README\.md"
)


def _is_output(folder: Path) -> bool:
    """Whether a run, a study or a model lives here. Data may happen to be called run.json."""
    records = [path for name in (RECORD, "study.json") if (path := folder / name).is_file()]
    return any(folder.glob("*.safetensors")) or any(b'"format_version"' in path.read_bytes() for path in records)


def _own_files(root: Path, files: Iterable[Path]) -> list[Path]:
    """The `files`, which are relative to `root`, that neither a run nor an open spreadsheet program has written."""
    is_output = cache(lambda folder: _is_output(root / folder))
    return [
        path
        for path in files
        if not path.name.startswith("~$")
        and not any(map(is_output, path.parents[:-1]))
        and not (_OUTPUTS.fullmatch(str(path)) and is_output(Path()))
    ]


def matching_files(pattern: Path) -> list[Path]:
    root = Path(*takewhile(lambda part: glob.escape(part) == part, pattern.parent.parts))
    matches = sorted(filter(os.path.isfile, glob.glob(str(pattern), recursive=True)))
    return [root / path for path in _own_files(root, (Path(match).relative_to(root) for match in matches))]


def _tables(folder: Path, known: list[Path], encoding: str, named: Set[str]) -> list[Path]:
    """The files that are not documents, without any JSON settings that lie beside the data."""
    tables = [path for path in known if kind_of(path) not in DOCUMENTS]
    small = [
        path for path in tables if kind_of(path) == ".json" and (folder / path).stat().st_size < MAX_SETTINGS_BYTES
    ]
    settings = {path for path in small if holds_settings(folder / path, encoding, named)}
    others = [path for path in tables if path not in settings]
    documents = [path for path in known if kind_of(path) in DOCUMENTS and path.stem.lower() != "readme"]
    # Many such files are more likely a row each, with columns that the user has yet to name.
    if others and (len(settings) <= len(others) or any(kind_of(path) != ".json" for path in others)):
        return others
    if others or not settings or not documents:
        return tables
    if len(documents) < len(settings):
        pattern = folder / "**" / f"*{documents[0].suffix}"
        raise LoraFfnError(
            f"{folder} holds documents, such as {documents[0]}, and JSON files with no known column, such as "
            f'{tables[0]}. To read the documents, pass --data "{pattern}". To read the JSON, name its columns.'
        )
    return []


def folder_files(
    folder: Path, options: SourceOptions, splits: tuple[str, ...], named: Set[str]
) -> tuple[list[Path], str | None]:
    """A folder's tables, or else its documents, and a notice of the rest. Where names tell splits apart, only one."""
    files = sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    files = _own_files(folder, (path for path in files if not any(part.startswith(".") for part in path.parts)))
    known = [path for path in files if kind_of(path) in KINDS]
    tables = _tables(folder, known, options.encoding, named)
    chosen = tables or [path for path in known if kind_of(path) in DOCUMENTS]

    def named_for(split: str) -> list[Path]:
        word = re.compile(rf"(?<![a-z]){re.escape(split)}(ing)?(set|data)?(?![a-z])", re.IGNORECASE)
        return [path for path in chosen if word.search(str(path))]

    # Among documents with titles of their own, "train" is a subject and not a split.
    titled = not tables and set(chosen).difference(*map(named_for, ("train", "readme", *HELD_OUT_SPLITS)))
    if options.split or (named_for("train") and not titled):
        chosen = next(filter(None, map(named_for, splits)), [])
    elif tables:  # such as data.jsonl beside test.jsonl
        held_out = [path for split in HELD_OUT_SPLITS for path in named_for(split)]
        chosen = next(filter(None, map(named_for, splits)), [path for path in chosen if path not in held_out] or chosen)
    if not chosen:
        wanted = f'named "{options.split}"' if options.split else f"of a known kind ({', '.join(KINDS)})"
        raise LoraFfnError(f"The folder {folder} holds no file {wanted}.")
    notice = None
    if others := sorted(map(str, set(files) - set(chosen))):
        listed = ", ".join(others[:5]) + (f" and {len(others) - 5:,} more" if len(others) > 5 else "")
        notice = f"Not read in {folder}: {listed}. Name a file itself to read it."
    return [folder / path for path in chosen], notice
