"""The values in a row: their exact text, their limits, and the error for a bad one."""

import json
import math
import re
import secrets
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import date, time
from decimal import Decimal
from typing import Any, Self

from lora_ffn.errors import LoraFfnError

MAX_ROW_CHARACTERS = 8_000_000
MAX_NESTING = 64
MAX_MESSAGES = 2_000
MAX_RENDERED_CHARACTERS = 250_000_000  # a chat is rendered once for each reply
TOO_LARGE = f"it has more than {MAX_ROW_CHARACTERS:,} characters, the limit for a row. Split it."
TOO_DEEP = f"its JSON is nested more than {MAX_NESTING} levels deep, the limit. Flatten it."
KEY_TWICE = 'the key "{}" occurs twice in one object. Remove one.'


class InvalidRow(LoraFfnError):
    """A fault in one row. Whoever knows the file and the row puts them in front of the message."""


class LeftOut(Exception):
    """A valid row that must not be learned. The message is the reason under which it is counted: "labelled bad"."""


# Each row's place, with its fields or with the reason that they cannot be read.
Rows = Iterator[tuple[str, Any]]


@dataclass(frozen=True)
class Unreadable:
    """A cell whose text is unknown. It is an error only if its column is used."""

    reason: str


class SpeltNumber(float):
    """A JSON number that remembers its spelling, so that 1.50 is not trained as 1.5."""

    spelling: str

    def __new__(cls, spelling: str) -> Self:
        number = super().__new__(cls, spelling)
        number.spelling = spelling
        return number

    def __repr__(self) -> str:
        return self.spelling


class PaddedObject(dict[str, Any]):
    """An object from Arrow without its nulls, which may have been written or may stand for other rows' keys."""

    null_key: str


def _integer(spelling: str) -> int | float:
    exact = spelling != "-0" and len(spelling) < sys.int_info.str_digits_check_threshold
    return int(spelling) if exact else SpeltNumber(spelling)


def repeated(names: Iterable[str]) -> list[str]:
    return [name for name, count in Counter(names).items() if count > 1]


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise InvalidRow(KEY_TWICE.format(repeated(key for key, _ in pairs)[0]))
    return fields


DECODER = json.JSONDecoder(parse_float=SpeltNumber, parse_int=_integer, object_pairs_hook=_object)
_NUMBER_MARK = secrets.token_hex(16)


def parse_json(text: str) -> Any:
    """Raises `ValueError` for bad syntax, and `InvalidRow` for JSON that would lose data or is too deep to parse."""
    try:
        return DECODER.decode(text)
    except RecursionError:
        raise InvalidRow(TOO_DEEP) from None


def dump_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **layout: Any) -> str:
    """`json.dumps`, with numbers as they were spelt. It has no hook for numbers, so they pass as marked strings."""

    def marked(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: marked(child) for key, child in item.items()}
        if isinstance(item, list | tuple):
            return list(map(marked, item))
        return _NUMBER_MARK + item.spelling if isinstance(item, SpeltNumber) else item

    text = json.dumps(marked(value), ensure_ascii=ensure_ascii, indent=indent, **layout)
    return re.sub(f'"{_NUMBER_MARK}([^"]*)"', r"\1", text)


def descendants(value: Any, field: str) -> Iterator[tuple[str, Any]]:
    """The value and all that it holds, outermost first, each with its path."""
    queue = [(field, value, 0)]
    for path, item, depth in queue:
        if depth > MAX_NESTING:
            raise InvalidRow(f'"{field}": {TOO_DEEP}')
        yield path, item
        if isinstance(item, dict | list | tuple):
            children = item.items() if isinstance(item, dict) else enumerate(item)
            queue += [(f"{path}.{key}", child, depth + 1) for key, child in children]


def json_text(value: Any, field: str, *, exact: bool = False) -> str:
    """`exact` refuses an object that may not have the keys that were written."""
    for _, item in descendants(value, field):
        if isinstance(item, Unreadable):
            raise InvalidRow(f'"{field}" {item.reason}')
        if exact and isinstance(item, PaddedObject):
            raise InvalidRow(
                f'"{field}" has a null for "{item.null_key}". Parquet and Datasets give each object the keys of all '
                "the others, so it may not have been written. Store the column as JSON strings (json.dumps)."
            )
    try:
        return dump_json(value)
    except TypeError:
        raise InvalidRow(f'"{field}" holds something other than text or JSON. Convert it to text.') from None


def is_null(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))  # pandas writes NaN for a blank


def is_blank(value: Any) -> bool:
    return not value.strip() if isinstance(value, str) else is_null(value)


def as_text(value: Any, field: str) -> str:
    """The text to train on: a string as it is, nothing for a null, and JSON for the rest."""
    if isinstance(value, str):
        return value
    if is_null(value):
        return ""
    if isinstance(value, date | time | Decimal):
        return str(value)
    return json_text(value, field, exact=True)


def as_json(value: Any, field: str) -> Any:
    """A structure that may have been stored as a JSON string."""
    if not isinstance(value, str):
        return value
    try:
        return parse_json(value)
    except ValueError as error:
        raise InvalidRow(f'"{field}" is not valid JSON ({error}). Correct it.') from None
