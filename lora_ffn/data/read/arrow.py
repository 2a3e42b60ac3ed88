"""Parquet files and `datasets` tables to rows, undoing what Arrow does to values where that can be known."""

import json
from collections.abc import Iterable, Iterator, Set
from contextlib import contextmanager
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from lora_ffn.data.columns import KNOWN_COLUMNS, TOOLS, plain_name
from lora_ffn.data.rows.messages import is_message
from lora_ffn.data.values import InvalidRow, PaddedObject, Rows, SpeltNumber, Unreadable, parse_json, repeated
from lora_ffn.errors import LoraFfnError

_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)
# The keys under which a message holds JSON of the user's own design.
_FREE_FORM = ("arguments", "args", "input", "parameters", "response", "json")


@contextmanager
def _open(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(path, arrow_extensions_enabled=True) as file:
            yield file
    except (OSError, UnicodeError, pa.ArrowException) as error:
        raise LoraFfnError(f"Cannot read {path} as Parquet: {error}") from None


def parquet_schema(path: Path) -> pa.Schema:
    with _open(path) as file:
        return file.schema_arrow


def read_parquet(path: Path) -> Rows:
    with _open(path) as file:
        yield from _read_batches(str(path), file.iter_batches(1024), file.schema_arrow)


def dataset_schema(dataset: Any) -> pa.Schema | None:
    """Of the rows that a Dataset or an IterableDataset gives, unless a transform or a generator makes them."""
    form = getattr(dataset, "format", {})
    if dataset.features is None or form.get("type") == "custom":
        return None
    return dataset.features.arrow_schema


def read_dataset(name: str, dataset: Any) -> Rows:
    if (schema := dataset_schema(dataset)) is not None:
        yield from _read_batches(name, dataset.with_format("arrow").iter(1024), schema)
        return
    features = {} if dataset.features is None else dataset.features.to_dict()
    for number, row in enumerate(dataset, 1):
        yield f"{name}, row {number}", _restore_row(row, {}, features)


def read_table(name: str, table: pa.Table) -> Rows:
    return _read_batches(name, table.to_batches(1024), table.schema)


def _read_batches(name: str, batches: Iterable[Any], schema: pa.Schema) -> Rows:
    if twice := repeated(schema.names):
        raise LoraFfnError(f'{name}: two columns are named "{twice[0]}". Rename one.')
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features") or {}
    kinds = dict(zip(schema.names, schema.types, strict=True))
    for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
        yield f"{name}, row {number}", _restore_row(row, kinds, features)


def _restore_row(row: dict[str, Any], kinds: dict[str, pa.DataType], features: dict[str, Any]) -> dict[str, Any]:
    return {
        column: _restore(value, kinds.get(column), features.get(column), plain_name(column) in TOOLS)
        for column, value in row.items()
        if not column.startswith("__index_level_")  # the row numbers that pandas adds
    }


def _item_type(kind: Any) -> Any:
    while isinstance(kind, (*_LISTS, pa.DictionaryType)):
        kind = kind.value_type
    return kind


def _fields(kind: Any) -> dict[str, Any]:
    kind = _item_type(kind)
    return {field.name: field.type for field in kind} if isinstance(kind, pa.StructType) else {}


def _item_feature(feature: Any) -> dict[str, Any]:
    """The description that `datasets` stores, without the lists around it."""
    if isinstance(feature, list):
        return _item_feature(feature[0])
    if feature and feature.get("_type") in ("List", "LargeList", "Sequence"):
        return _item_feature(feature["feature"])
    return feature or {}


def _restore(value: Any, kind: Any, feature: Any, in_chat: bool) -> Any:
    """`kind` is the Arrow type, if known. `in_chat`: inside a message or a tool, where a null means no value."""
    if value is None:
        return None
    kind, feature = _item_type(kind), _item_feature(feature)
    labels = feature["names"] if feature.get("_type") == "ClassLabel" else None
    if isinstance(kind, pa.MapType) and isinstance(value, list) and all(isinstance(pair, tuple) for pair in value):
        return {key: _restore(item, kind.item_type, None, in_chat) for key, item in value}
    if isinstance(value, list):
        if labels is None and value and type(value[0]) is int:  # token ids, by the million
            return value
        return [_restore(item, kind, feature, in_chat) for item in value]
    if isinstance(value, dict):
        return _restore_object(value, kind, feature, in_chat or is_message(value, pairs=False))
    if labels is not None and type(value) is int:
        return labels[value] if 0 <= value < len(labels) else Unreadable(f"has no label ({value}). Give it one.")
    if isinstance(value, float) and kind in (pa.float32(), pa.float16()):  # widened, 0.1 is 0.10000000149011612
        return float(str(np.dtype(f"float{kind.bit_width}").type(value)))
    if isinstance(value, Decimal):
        return SpeltNumber(f"{value:f}")
    try:
        if isinstance(kind, pa.JsonType):
            return parse_json(value)
        return value.decode() if isinstance(value, bytes) else value
    except (ValueError, InvalidRow) as error:
        return Unreadable(f"cannot be read as text ({error}). Store it as a string.")


def _restore_object(value: dict[str, Any], kind: Any, feature: dict[str, Any], in_chat: bool) -> dict[str, Any]:
    """Arrow gives each object the keys of all the others, as nulls. A key that is never filled was written so."""
    kinds = _fields(kind)
    padding = [key for key, item in value.items() if item is None and (in_chat or kinds.get(key) != pa.null())]
    fields = {
        key: _restore(item, kinds.get(key), feature.get(key), in_chat)
        for key, item in value.items()
        if item is not None or key not in padding
    }
    if padding and not in_chat:
        fields = PaddedObject(fields)
        fields.null_key = padding[0]
    return fields


def lost_spelling_notice(name: str, schema: pa.Schema | None, named: Set[str]) -> str | None:
    """Names the trained values whose written form Arrow does not keep."""
    trained = (KNOWN_COLUMNS | named).difference({"input_ids"})
    paths = [path for field in schema or () for path in _lossy(field.name, field.type, trained, named, False)]
    if not paths:
        return None
    listed = ", ".join(f'"{path}"' for path in paths[:5])
    return (
        f"In {name}, {listed} may not be trained as written: typed columns store 1 as 1.0 beside 2.5, and give "
        "all of a column's objects the same keys in the same order. To keep what you wrote, store JSON strings."
    )


def _lossy(path: str, kind: Any, trained: Set[str], named: Set[str], in_chat: bool) -> Iterator[str]:
    kind = _item_type(kind)
    fields = _fields(kind)
    # A schema has no values, so these are objects that could be messages.
    if any(is_message(dict.fromkeys(_fields(inner), "user"), pairs=False) for inner in (kind, *fields.values())):
        in_chat = True
    elif (path.rpartition(".")[2] in _FREE_FORM) if in_chat else plain_name(path) in trained:
        picked = any(name.startswith(f"{plain_name(path)}.") for name in named)  # an option names a part of it
        if not picked and (pa.types.is_floating(kind) or len(fields) > 1 or any(map(_has_form, fields.values()))):
            yield path
            return
    for key, child in fields.items():
        yield from _lossy(f"{path}.{key}", child, trained, named, in_chat)


def _has_form(kind: Any) -> bool:
    return pa.types.is_floating(kind := _item_type(kind)) or pa.types.is_null(kind) or pa.types.is_struct(kind)
