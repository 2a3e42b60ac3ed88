"""JSON and JSON Lines files to rows. They are read here and not by `datasets`, whose loader changes values."""

import re
from collections.abc import Iterator, Sequence, Set
from contextlib import contextmanager
from itertools import chain, islice
from json import JSONDecodeError
from pathlib import Path
from typing import Any, TextIO

from lora_ffn.data.columns import CHATS, KNOWN_COLUMNS, SYSTEMS, plain_name
from lora_ffn.data.read.files import BOM, kind_of, lines, open_text, refuse_nul, unknown_split
from lora_ffn.data.rows.messages import is_message
from lora_ffn.data.values import (
    DECODER,
    KEY_TWICE,
    MAX_NESTING,
    MAX_ROW_CHARACTERS,
    TOO_DEEP,
    TOO_LARGE,
    InvalidRow,
    Rows,
    parse_json,
)
from lora_ffn.errors import LoraFfnError

USUAL_KEYS = ("data", "rows", "examples", "items", "records", "train")
_SHARED = (*SYSTEMS, "instruction", "definition", "prompt", "tools")
_SPACE = re.compile(rf"[ \t\r\n{BOM}]*")


def read_json(path: Path, encoding: str, named: Set[str], splits: Sequence[str], split: str | None = None) -> Rows:
    """A row a line, arrays of rows, rows one after another, or rows under a key: the content decides, not the suffix.

    `named` are the columns that the options name. Of several keys, the first of `splits` is read. `split` must exist.
    """
    by_line = _is_row_a_line(path, encoding)
    keys = None if by_line else _keys_of_rows(path, encoding, named, splits)
    if split and split.casefold() not in map(str.casefold, keys or ()):
        raise LoraFfnError(f'{path} has no rows under the key "{split}". Correct the split, or leave the option out.')
    return _refuse_columns(_read_lines(path, encoding) if by_line else _read_values(path, encoding, keys), path)


def _is_row_a_line(path: Path, encoding: str) -> bool:
    with open_text(path, encoding) as file:
        top = [line.strip() for line in islice(filter(str.strip, lines(file, path)), 2)]
    if not top:
        return True
    whole = [not isinstance(_parse_line(line), InvalidRow) for line in top]
    if whole[0]:
        return len(top) > 1
    # The first line is a broken row, which may be skipped, or else opens a value of several lines.
    opens = top[0].startswith("[") or top[0].endswith(("[", "{")) or top[-1].startswith(('"', "}"))
    return not opens and kind_of(path) != ".json"


def _read_lines(path: Path, encoding: str) -> Rows:
    with open_text(path, encoding) as file:
        for number, line in enumerate(lines(file, path), 1):
            if len(line) > MAX_ROW_CHARACTERS:
                while line and not line.endswith("\n"):
                    line = file.readline(MAX_ROW_CHARACTERS)
                yield f"{path}, row {number}", InvalidRow(TOO_LARGE)
            elif (line := line.removeprefix(BOM)).strip():  # files that were joined keep their marks
                yield f"{path}, row {number}", _parse_line(line)


def _parse_line(line: str) -> Any:
    try:
        return parse_json(line.rstrip().removesuffix(","))
    except InvalidRow as error:
        return error
    except JSONDecodeError as error:
        cause = f'{error.msg}, column {error.pos + 1}, at "{line[error.pos : error.pos + 20].strip()}"'
        return InvalidRow(f"it is not valid JSON ({cause}). Write one whole object a line, and nothing else.")


class _Scanner:
    """Walks the outer arrays and objects of a JSON text, holding little more than the largest row allowed."""

    def __init__(self, file: TextIO, path: Path) -> None:
        self._file, self._path = file, path
        self._text, self._at, self._ended = "", 0, False
        self._line, self._column = 1, 0  # where `_text` starts

    def peek(self) -> str:
        """The next character that is not white space, or nothing at the end."""
        while True:
            self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._ended or len(self._text) - self._at > MAX_ROW_CHARACTERS:
                return self._text[self._at : self._at + 1]
            more = refuse_nul(self._file.read(MAX_ROW_CHARACTERS // 4), self._path)
            self._line, self._column = self._position(self._at)
            self._text, self._at, self._ended = self._text[self._at :] + more, 0, not more

    def take(self, mark: str) -> bool:
        found = self.peek() == mark
        self._at += found
        return found

    def value(self) -> Any:
        self.peek()
        start = self._at
        try:
            value, self._at = DECODER.raw_decode(self._text, start)
        except JSONDecodeError as error:
            cut = not self._ended and (error.msg.startswith("Unterminated") or error.pos - start > MAX_ROW_CHARACTERS)
            raise (self.error(TOO_LARGE) if cut else self._syntax_error(error.msg, error.pos)) from None
        except (InvalidRow, RecursionError) as error:
            raise self.error(str(error) if isinstance(error, InvalidRow) else TOO_DEEP) from None
        return value

    def _entries(self, close: str) -> Iterator[None]:
        self._at += 1
        while not self.take(close):
            yield
            if not self.take(",") and self.peek() != close:
                raise self._syntax_error(f"Expecting ',' or '{close}'", self._at)

    def items(self) -> Iterator[Any]:
        """Of the array that comes next."""
        return (self.value() for _ in self._entries("]"))

    def members(self) -> Iterator[str]:
        """The keys of the object that comes next. The caller reads each key's value."""
        seen = set()
        for _ in self._entries("}"):
            key = self.value()
            if not isinstance(key, str) or not self.take(":"):
                raise self._syntax_error("Expecting a key in double quotes and a colon", self._at)
            if key in seen:
                raise self.error(KEY_TWICE.format(key))
            seen.add(key)
            yield key

    def outline(self, depth: int = 0) -> Any:
        """The next value, with each array cut down to its first item."""
        if self.peek() == "[":
            items = self.items()
            first = list(islice(items, 1))
            for _ in items:
                pass
            return first
        if self.peek() == "{" and depth < MAX_NESTING:
            return {key: self.outline(depth + 1) for key in self.members()}
        return self.value()

    def _position(self, at: int) -> tuple[int, int]:
        breaks = self._text.count("\n", 0, at)
        return self._line + breaks, (at - self._text.rfind("\n", 0, at) - 1) if breaks else self._column + at

    def _syntax_error(self, cause: str, at: int) -> LoraFfnError:
        line, column = self._position(at)
        found = self._text[at : at + 20].partition("\n")[0]
        where = f'line {line}, column {column + 1}, at "{found}"'
        return LoraFfnError(f"{self._path} is not valid JSON ({cause}: {where}). Correct it.")

    def error(self, message: str) -> LoraFfnError:
        return LoraFfnError(f"{self._path}, from line {self._position(self._at)[0]}: {message}")


@contextmanager
def _scan(path: Path, encoding: str) -> Iterator[_Scanner]:
    with open_text(path, encoding) as file:
        yield _Scanner(file, path)


def _only_object(path: Path, encoding: str) -> dict[str, Any] | None:
    """The outline of a file that is one object."""
    with _scan(path, encoding) as scanner:
        outline = scanner.outline() if scanner.peek() == "{" else None
        return None if scanner.peek() else outline


def _is_row(value: Any, named: Set[str]) -> bool:
    if isinstance(value, list):
        return bool(value) and is_message(value[0], pairs=False)
    names = set(map(plain_name, value)) if isinstance(value, dict) else set()
    return bool(names & (KNOWN_COLUMNS | named)) and not is_message(value, pairs=False)


def _collections(fields: dict[str, Any], named: Set[str]) -> Iterator[tuple[tuple[str, ...], Any]]:
    """The keys down to each array of objects, or object of rows, with its first item. None lies inside a row."""
    if len(fields) > 1 and all(isinstance(value, dict) and _is_row(value, named) for value in fields.values()):
        if not any(plain_name(key) in KNOWN_COLUMNS | named for key in fields):
            yield (), next(iter(fields.values()))
        return
    columns = [key for key in fields if plain_name(key) in KNOWN_COLUMNS | named]
    for key, value in fields.items():
        first = value[0] if isinstance(value, list) and value else None
        # {"conversations": [...]} is one chat if it lists turns, and a file of them if it lists chats.
        is_chat = isinstance(first, list) or (isinstance(first, dict) and set(map(plain_name, first)) & set(CHATS))
        lists_chats = plain_name(key) in CHATS and is_chat and _is_row(first, named)
        if columns and not lists_chats and not (key in USUAL_KEYS and _is_row(first, named)):
            continue
        if isinstance(first, dict | list) and not is_message(first, pairs=False):
            yield (key,), first
        elif isinstance(value, dict):
            yield from (((key, *keys), first) for keys, first in _collections(value, named))


def _keys_of_rows(path: Path, encoding: str, named: Set[str], splits: Sequence[str]) -> tuple[str, ...] | None:
    """The keys that lead to the rows, or None if the file's outermost values are the rows."""
    fields = _only_object(path, encoding) or {}
    found = dict(_collections(fields, named))
    if found and (lost := [key for key in fields if plain_name(key) in _SHARED and fields[key]]):
        raise LoraFfnError(f'{path} has "{lost[0]}" beside its rows, where it would not be read. Put it in each row.')
    likely = [keys for keys, first in found.items() if _is_row(first, named)] or list(found)
    for wanted in (*([name.casefold()] for name in splits), USUAL_KEYS):
        if chosen := [keys for keys in likely if any(key.casefold() in wanted for key in keys)]:
            likely = chosen
            break
    if len(likely) > 1:
        raise unknown_split(path, "rows under the keys", (f'"{".".join(keys)}"' for keys in likely[:10]))
    return likely[0] if likely else None


def holds_settings(path: Path, encoding: str, named: Set[str]) -> bool:
    """Whether a file is one object that is no row and holds none."""
    try:
        fields = _only_object(path, encoding)
    except LoraFfnError:  # reported if the file is read
        return False
    if fields is None or _is_row(fields, named):
        return False
    return not any(
        (keys[-1:] and keys[-1] in USUAL_KEYS) or _is_row(first, named) for keys, first in _collections(fields, named)
    )


def _read_values(path: Path, encoding: str, keys: tuple[str, ...] | None) -> Rows:
    with _scan(path, encoding) as scanner:
        for number, row in enumerate(_outermost(scanner) if keys is None else _under(scanner, keys), 1):
            yield f"{path}, row {number}", row


def _outermost(scanner: _Scanner) -> Iterator[Any]:
    while mark := scanner.peek():
        if mark == "[":
            items = scanner.items()
            first = list(islice(items, 1))
            yield from [[*first, *items]] if first and is_message(first[0], pairs=False) else chain(first, items)
        else:
            yield scanner.value()
        scanner.take(",")


def _under(scanner: _Scanner, keys: tuple[str, ...]) -> Iterator[Any]:
    if scanner.peek() == "[":
        yield from scanner.items()
        return
    for key in scanner.members():
        if not keys:
            yield scanner.value()
        elif key == keys[0]:
            yield from _under(scanner, keys[1:])
        else:
            scanner.outline()


def _refuse_columns(rows: Rows, path: Path) -> Rows:
    """A table saved column by column, as pandas does by default, would pass for one row with JSON in each field."""
    top = list(islice(rows, 2))
    if len(top) == 1 and isinstance(fields := top[0][1], dict) and not any(map(is_message, fields.values())):
        columns = [list(value.values()) if isinstance(value, dict) else value for value in fields.values()]
        sizes = {len(column) if isinstance(column, list) else 0 for column in columns}
        if len(sizes) == 1 and min(sizes) > 1 and any(isinstance(column[0], str) for column in columns):
            raise LoraFfnError(
                f"{path} holds a list of values for each column, not an object for each row. "
                'From pandas, save it with to_json(orient="records").'
            )
    return chain(top, rows)
