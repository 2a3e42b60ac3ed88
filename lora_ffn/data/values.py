"""The values in a row: their exact text, their limits, and the error for a bad one."""

import json
import math
import re
import secrets
import sys
from collections.abc import Iterator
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


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        repeated = next(key for key, value in pairs if fields.pop(key, pairs) is pairs)
        raise InvalidRow(f'the key "{repeated}" occurs twice in one object. Remove one.')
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


def _nested(value: Any, field: str) -> Iterator[Any]:
    """`value` and all that it holds."""
    level = [value]
    for _ in range(MAX_NESTING + 1):
        yield from level
        containers = (item for item in level if isinstance(item, dict | list | tuple))
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
        if not level:
            return
    raise InvalidRow(f'"{field}": {TOO_DEEP}')


def json_text(value: Any, field: str) -> str:
    for item in _nested(value, field):
        if isinstance(item, Unreadable):
            raise InvalidRow(f'"{field}" {item.reason}')
    try:
        return dump_json(value)
    except TypeError:
        raise InvalidRow(f'"{field}" holds something other than text or JSON. Convert it to text.') from None


def has_message_keys(keys: Any) -> bool:
    """Whether an object with these keys is a message rather than a row. It need not be a valid one."""
    speakers = ("role", "from", "speaker", "author")
    bodies = ("content", "value", "parts", "text", "message", "tool_calls")
    if not isinstance(keys, dict | set) or not any(key in keys for key in bodies):
        return False
    # A document may have an "author" or be "from" somewhere.
    return "role" in keys or (any(key in keys for key in speakers) and "text" not in keys)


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
    for item in _nested(value, field):
        if isinstance(item, PaddedObject):
            raise InvalidRow(
                f'"{field}" has a null for "{item.null_key}". Parquet and Datasets give each object the keys of all '
                "the others, so it may not have been written. Store the column as JSON strings (json.dumps)."
            )
    return json_text(value, field)


def as_json(value: Any, field: str) -> Any:
    """A structure that may have been stored as a JSON string."""
    if not isinstance(value, str):
        return value
    try:
        return parse_json(value)
    except ValueError as error:
        raise InvalidRow(f'"{field}" is not valid JSON ({error}). Correct it.') from None
