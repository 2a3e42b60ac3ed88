"""Where rows come from: files, folders, the hub, or Python."""

import codecs
import glob
import hashlib
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lora_ffn.config.data import SourceOptions
from lora_ffn.data.demo import demo_rows
from lora_ffn.data.files import read_document, read_json, read_json_lines, read_parquet, refuse_columns, without_padding
from lora_ffn.data.tables import read_delimited, read_workbook
from lora_ffn.data.values import TOO_DEEP, Rows
from lora_ffn.errors import LoraFfnError, did_you_mean

DOCUMENTS = (".txt", ".md", ".markdown")
TEXT_READERS = {
    ".jsonl": read_json_lines,
    ".ndjson": read_json_lines,
    ".json": read_json,
    ".csv": read_delimited,
    ".tsv": read_delimited,
} | dict.fromkeys(DOCUMENTS, read_document)
KINDS = (*TEXT_READERS, ".xlsx", ".xlsm", ".parquet")
HELD_OUT_SPLITS = ("validation", "valid", "val", "dev", "eval", "evaluation", "test")


@dataclass(frozen=True)
class Source:
    name: str
    rows: Callable[[], Rows]
    digest: Callable[[], str]
    """Changes whenever the rows do."""
    notice: str | None = None
    paths: tuple[Path, ...] = ()
    """The local files that hold the rows."""


def is_paths(data: Any) -> bool:
    """Whether an argument from Python names files, rather than holding rows."""
    first = data[0] if isinstance(data, list | tuple) and data else data
    return isinstance(first, str | os.PathLike)


def find_sources(options: SourceOptions, rows: Any = None, *, held_out: bool = False) -> list[Source]:
    """The sources that `options.data` names, or `rows`, or the demo. `held_out` prefers a test split."""
    if rows is not None:
        return [python_source(rows, "the evaluation data" if held_out else "the data")]
    if not options.data:
        return [python_source(demo_rows(), "the demo data")]
    try:
        codecs.lookup(options.encoding)
    except LookupError:
        raise LoraFfnError(f'--encoding "{options.encoding}" is unknown. Try utf-8, utf-16 or cp1252.') from None
    splits = (options.split,) if options.split else (*HELD_OUT_SPLITS, "train") if held_out else ("train",)
    sources = []
    for name in options.data:
        path = Path(os.path.expanduser(name))
        if not name.strip():
            raise LoraFfnError("The name of the data is empty. Pass a file, a folder or a hub data set.")
        if os.path.isfile(path):
            if options.split and _kind(path) not in (".xlsx", ".xlsm"):
                raise LoraFfnError(f'{path} is one file, and has no split "{options.split}". Leave the option out.')
            sources.append(_file_source(path, options))
        elif any(os.path.isfile(path / marker) for marker in ("state.json", "dataset_dict.json")):
            sources.append(_datasets_source(str(path), options, splits, on_disk=True))
        elif os.path.isdir(path):
            sources += _folder_sources(path, options, splits)
        elif matches := sorted(filter(os.path.isfile, glob.glob(str(path), recursive=True))):
            sources += [_file_source(Path(match), options) for match in matches]
        elif _kind(path) not in KINDS and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
            sources.append(_datasets_source(name, options, splits, on_disk=False))
        else:
            neighbours = os.listdir(path.parent) if os.path.isdir(path.parent) else []
            raise LoraFfnError(f"There is no file or folder {name}.{did_you_mean(path.name, neighbours)}")
    return list({source.name: source for source in sources}.values())


def _kind(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _file_source(path: Path, options: SourceOptions, notice: str | None = None) -> Source:
    kind = _kind(path)
    if kind not in KINDS:
        raise LoraFfnError(f"{path} is of no known kind. Save it, or name it, as one of {', '.join(KINDS)}.")

    def rows() -> Rows:
        if kind in TEXT_READERS:
            return refuse_columns(TEXT_READERS[kind](path, options.encoding), path)
        return read_parquet(path) if kind == ".parquet" else read_workbook(path, options.split)

    def digest() -> str:
        try:
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
        except OSError as error:
            raise LoraFfnError(f"Cannot read {path}: {error.strerror}.") from None

    sheet = f" ({options.split})" if options.split else ""
    return Source(f"{path}{sheet}", rows, digest, notice, (path,))


def _folder_sources(folder: Path, options: SourceOptions, splits: tuple[str, ...]) -> list[Source]:
    """A folder's tables, or else its documents. Where their names tell splits apart, only one split."""
    files = sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    files = [path for path in files if not any(part.startswith((".", "~$")) for part in path.parts)]
    known = [path for path in files if _kind(path) in KINDS]
    tables = [path for path in known if _kind(path) not in DOCUMENTS]
    chosen = tables or known

    def named(split: str) -> list[Path]:
        word = re.compile(rf"(?<![a-z]){re.escape(split)}(ing)?(set|data)?(?![a-z])", re.IGNORECASE)
        return [path for path in chosen if word.search(str(path))]

    # Among documents with titles of their own, "train" is a subject and not a split.
    titled = not tables and set(chosen).difference(*map(named, ("train", "readme", *HELD_OUT_SPLITS)))
    if options.split or (named("train") and not titled):
        chosen = next(filter(None, map(named, splits)), [])
    elif tables:  # such as data.jsonl beside test.jsonl
        held_out = [path for split in HELD_OUT_SPLITS for path in named(split)]
        chosen = next(filter(None, map(named, splits)), [path for path in chosen if path not in held_out] or chosen)
    if not chosen:
        wanted = f'named "{options.split}"' if options.split else f"of a known kind ({', '.join(KINDS)})"
        raise LoraFfnError(f"The folder {folder} holds no file {wanted}.")
    notice = None
    if others := sorted(map(str, set(files) - set(chosen))):
        listed = ", ".join(others[:5]) + (f" and {len(others) - 5:,} more" if len(others) > 5 else "")
        notice = f"Not read in {folder}: {listed}. Name a file itself to read it."
    return [_file_source(folder / path, options.replace(split=None), notice) for path in chosen]


def _datasets_source(name: str, options: SourceOptions, splits: tuple[str, ...], *, on_disk: bool) -> Source:
    import datasets

    location = name
    try:
        if on_disk:
            loaded = datasets.load_from_disk(name)
        else:
            loaded = datasets.load_dataset(name, options.data_config, split=options.split)
    except Exception as error:  # the hub client, the network and every file format have their own
        raise LoraFfnError(
            f'"{name}" is neither a data file nor a data set that loads: {error}\n'
            "Check the name, --data-config and --split. A gated or private data set needs `hf auth login`."
        ) from None
    if isinstance(loaded, Mapping):
        split = next((split for split in splits if split in loaded), None)
        if split is None:
            raise LoraFfnError(f"{name} has the splits {', '.join(loaded)}. Choose one with --split (or --eval-split).")
        name, loaded = f"{name} ({split})", loaded[split]
    source = python_source(loaded, name)
    if on_disk:  # it can be overwritten under the same fingerprint, while a hub data set's follows its revision
        return replace(source, paths=tuple(filter(Path.is_file, Path(location).rglob("*"))))
    return replace(source, digest=lambda: loaded._fingerprint)


def python_source(table: Any, name: str) -> Source:
    """A `datasets.Dataset`, or any iterable of dicts."""
    arrow = hasattr(table, "with_format")
    if isinstance(table, Mapping | str) or not hasattr(table, "__iter__") or (hasattr(table, "columns") and not arrow):
        raise LoraFfnError(f"Pass {name} as a list of dicts or one split of a Dataset, not a {type(table).__name__}.")
    if not arrow:
        table = list(table)
    elif getattr(table, "format", {}).get("type") not in (None, "custom"):  # it would give arrays, not lists
        table = table.with_format(None)

    def rows() -> Rows:
        for number, row in enumerate(table, 1):
            yield f"{name}, row {number}", without_padding(row) if arrow else row

    def digest() -> str:
        content = hashlib.sha256()
        for place, row in rows():
            try:
                content.update(repr(row).encode())
            except RecursionError:
                raise LoraFfnError(f"{place}: {TOO_DEEP}") from None
        return content.hexdigest()

    return Source(name, rows, digest)
