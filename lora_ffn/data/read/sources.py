"""Where rows come from: files, folders, the hub, or Python."""

import codecs
import hashlib
import os
import re
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from lora_ffn.config.data import FormatOptions, SourceOptions
from lora_ffn.data.columns import plain_name
from lora_ffn.data.read import arrow, frames
from lora_ffn.data.read.demo import demo_rows
from lora_ffn.data.read.files import DELIMITED, JSON, KINDS, PARQUET, WORKBOOKS, kind_of, read_document, unknown_split
from lora_ffn.data.read.folders import HELD_OUT_SPLITS, folder_files, matching_files
from lora_ffn.data.read.hub import load_split
from lora_ffn.data.read.json_files import read_json
from lora_ffn.data.read.tables import read_delimited
from lora_ffn.data.read.workbooks import read_workbook
from lora_ffn.data.rows.messages import looks_like_messages
from lora_ffn.data.rows.row import named_columns, path_steps
from lora_ffn.data.values import TOO_DEEP, Rows, repeated
from lora_ffn.errors import LoraFfnError, did_you_mean

_MESSAGE_KEYS = {"role", "content", "name", "tool_calls", "tool_call_id", "reasoning_content", "weight"}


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
    named = _named_columns(options)
    if rows is not None:
        name = "the evaluation data" if held_out else "the data"
        if not _are_tables(rows):
            return [python_source(rows, name, named)]
        return [python_source(table, f"table {number} of {name}", named) for number, table in enumerate(rows, 1)]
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
            if options.split and kind_of(path) not in (*WORKBOOKS, ".json"):
                raise LoraFfnError(f'{path} is one file, and has no split "{options.split}". Leave the option out.')
            sources.append(_file_source(path, options, splits, named))
        elif any(os.path.isfile(path / marker) for marker in ("state.json", "dataset_dict.json")):
            sources.append(_saved_source(path, splits, named))
        elif os.path.isdir(path):
            files, notice = folder_files(path, options, splits, named)
            sources += [_file_source(file, options.replace(split=None), splits, named, notice) for file in files]
        elif matches := matching_files(path):
            sources += [_file_source(match, options, splits, named) for match in matches]
        elif kind_of(path) not in KINDS and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
            sources.append(_hub_source(name, options, splits, named))
        else:
            neighbours = os.listdir(path.parent) if os.path.isdir(path.parent) else []
            raise LoraFfnError(f"There is no file or folder {name}.{did_you_mean(path.name, neighbours)}")
    return list({source.name: source for source in sources}.values())


def grouped_sources(options: SourceOptions, rows: Any = None, *, held_out: bool = False) -> dict[str, list[Source]]:
    """Those of each name in `options.data`, or of each table in `rows`."""
    if rows is not None or not options.data:
        return {source.name: [source] for source in find_sources(options, rows, held_out=held_out)}
    groups = [find_sources(options.replace(data=name), held_out=held_out) for name in options.data]
    if twice := repeated(source.name for group in groups for source in group):
        raise LoraFfnError(f"{twice[0]} is in two of the sources. To weigh them, keep their files apart.")
    return dict(zip(options.data, groups, strict=True))


def _are_tables(rows: Any) -> bool:
    """Whether this is a list of frames, Datasets or lists of rows. A list of messages is no table, but a row."""

    def is_table(item: Any) -> bool:
        if not isinstance(item, list):
            return hasattr(item, "with_format") or hasattr(item, "columns")
        return bool(item) and all(isinstance(row, dict | list) for row in item) and not looks_like_messages(item)

    return isinstance(rows, list | tuple) and bool(rows) and all(map(is_table, rows))


def _named_columns(options: SourceOptions) -> frozenset[str]:
    """The columns that the format options name, which tell a header from a title and a row from a wrapper.

    A path such as "answers.text.0" counts as "answers" and as "answers.text".
    """
    names = named_columns(options) if isinstance(options, FormatOptions) else []
    return frozenset(
        plain_name(form)
        for name in names
        for form in (name, path_steps(name)[0], re.sub(r"\.-?\d+\b", "", ".".join(path_steps(name))))
    )


def _file_source(
    path: Path, options: SourceOptions, splits: tuple[str, ...], named: Set[str], notice: str | None = None
) -> Source:
    kind = kind_of(path)
    if kind not in KINDS:
        raise LoraFfnError(f"{path} is of no known kind. Save it, or name it, as one of {', '.join(KINDS)}.")

    def rows() -> Rows:
        if kind in JSON:
            return read_json(path, options.encoding, named, splits, options.split)
        if kind in DELIMITED:
            return read_delimited(path, options.encoding, named)
        if kind in WORKBOOKS:
            return read_workbook(path, options.split, named)
        return arrow.read_parquet(path) if kind in PARQUET else read_document(path, options.encoding)

    def digest() -> str:
        try:
            with path.open("rb") as file:
                content = hashlib.file_digest(file, "sha256").hexdigest()
        except OSError as error:
            raise LoraFfnError(f"Cannot read {path}: {error.strerror}.") from None
        return f"{content} {splits}" if kind in JSON else content  # they choose among its keys

    if kind in PARQUET and (lost := arrow.lost_spelling_notice(str(path), arrow.parquet_schema(path), named)):
        notice = f"{notice} {lost}" if notice else lost

    sheet = f" ({options.split})" if options.split else ""
    return Source(f"{path}{sheet}", rows, digest, notice, (path,))


def _saved_source(folder: Path, splits: tuple[str, ...], named: Set[str]) -> Source:
    import datasets

    try:
        name, loaded = str(folder), datasets.load_from_disk(str(folder))
    except Exception as error:  # JSON, Arrow and the file system each have their own
        raise LoraFfnError(f"Cannot read {folder} as a saved data set: {error}. Save it again.") from None
    if isinstance(loaded, Mapping):
        if (split := next((split for split in splits if split in loaded), None)) is None:
            raise unknown_split(name, "the splits", loaded)
        name, loaded = f"{name} ({split})", loaded[split]
    return replace(python_source(loaded, name, named), paths=tuple(filter(Path.is_file, folder.rglob("*"))))


def _hub_source(name: str, options: SourceOptions, splits: tuple[str, ...], named: Set[str]) -> Source:
    split, loaded = load_split(name, options, splits)
    # The fingerprint follows the revision, which saves reading the rows.
    return replace(python_source(loaded, f"{name} ({split})", named), digest=lambda: loaded._fingerprint)


def python_source(table: Any, name: str, named: Set[str] = frozenset()) -> Source:
    """A `datasets.Dataset`, a pandas, polars or Arrow table, or any iterable of dicts or of lists of messages."""
    rows, schema = _python_rows(table, name)

    def digest() -> str:
        content = hashlib.sha256()
        for place, row in rows():
            try:
                content.update(repr(row).encode())
            except RecursionError:
                raise LoraFfnError(f"{place}: {TOO_DEEP}") from None
        return content.hexdigest()

    return Source(name, rows, digest, arrow.lost_spelling_notice(name, schema, named))


def _python_rows(table: Any, name: str) -> tuple[Callable[[], Rows], pa.Schema | None]:
    """With the types of the columns that may not hold what was written."""
    if hasattr(table, "with_format") and not isinstance(table, Mapping):
        return partial(arrow.read_dataset, name, table), arrow.dataset_schema(table)
    if frames.is_pandas(table):
        return partial(frames.read_pandas, name, table), frames.float_columns(table)
    if hasattr(table, "to_list"):  # a column of a frame
        table = frames.plain(table.to_list())
    elif hasattr(table, "__arrow_c_stream__"):
        try:
            typed = pa.table(table)
        except (pa.ArrowException, TypeError) as error:
            raise LoraFfnError(f"Cannot read {name}: {error}. Convert its columns to text.") from None
        return partial(arrow.read_table, name, typed), typed.schema
    if isinstance(table, Mapping | str) or not hasattr(table, "__iter__"):
        raise LoraFfnError(
            f"Pass {name} as a list of dicts, a DataFrame or one split of a Dataset, not a {type(table).__name__}."
        )
    listed = list(table)
    if listed and all(isinstance(item, dict) and {"role"} < item.keys() <= _MESSAGE_KEYS for item in listed):
        listed = [listed]  # one chat. With any other key, such as a chat's id, it might be several.
    return lambda: ((f"{name}, row {number}", row) for number, row in enumerate(listed, 1)), None
