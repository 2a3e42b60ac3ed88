"""The keys of one object in a row, sorted by their meaning. None is passed over in silence."""

import re
from dataclasses import dataclass, field
from typing import Any

from lora_ffn.data.columns import plain_name
from lora_ffn.data.rows.dialects import CONTENT_WORDS, METADATA_WORDS
from lora_ffn.data.values import InvalidRow, descendants, is_blank, parse_json

_OPENS_JSON = re.compile(r"\s*[\[{]")
_PROSE = re.compile(r"\S\s+\S+\s+\S|[^\x00-\u2e7f]{6}")  # three words, or a phrase in a script with no spaces


def is_filled(value: Any) -> bool:
    return bool(value) if isinstance(value, list | tuple | dict) else not is_blank(value)


def structure(value: Any) -> Any:
    """The list or object that a table stores as a JSON string. Any other value as it is."""
    if isinstance(value, str) and _OPENS_JSON.match(value):
        try:
            return parse_json(value)
        except (ValueError, InvalidRow):
            return value
    return list(value) if isinstance(value, tuple) else value


def by_name(item: Any) -> dict[str, Any]:
    """An object's values by plain name, without the nulls that Arrow gives it for the keys of other objects."""
    return {plain_name(k): v for k, v in item.items() if v is not None} if isinstance(item, dict) else {}


def as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


@dataclass
class Findings:
    """What reading a row's chat met besides its messages."""

    unused: list[str] = field(default_factory=list)
    labelled_bad: bool = False

    def skip(self, path: str) -> None:
        self.unused.append(re.sub(r"\[\d+\]", "", path))

    def unknown(self, key: str, value: Any, where: str) -> None:
        """Refuse a key that may hold text to learn, and name any other as unused."""
        words, path = plain_name(key).split("_"), f"{where}.{key}"
        texts = [text for _, text in descendants(value, path) if isinstance(text, str) and text.strip()]
        if METADATA_WORDS.isdisjoint(words) and (
            (texts and not CONTENT_WORDS.isdisjoint(words)) or any(_PROSE.search(text) for text in texts)
        ):
            raise InvalidRow(
                f'"{where}" has "{key}", which is not understood and may hold text to learn. '
                'Move it into "content", "reasoning_content", "tool_calls" or a "tools" column, or remove it.'
            )
        self.skip(path)


def sort_keys(item: dict[str, Any], meanings: dict[str, str], where: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The values by meaning, and the filled keys that have none."""
    known: dict[str, Any] = {}
    others = {}
    for key, value in item.items():
        meaning = meanings.get(plain_name(key))
        if meaning is None:
            if is_filled(value):
                others[key] = value
        elif value is not None and not is_filled(known.get(meaning)):
            known[meaning] = value
        elif is_filled(value) and value != known[meaning]:
            first = next(k for k, v in item.items() if meanings.get(plain_name(k)) == meaning and is_filled(v))
            raise InvalidRow(f'"{where}" has both "{first}" and "{key}", and they differ. Keep one.')
    return known, others
