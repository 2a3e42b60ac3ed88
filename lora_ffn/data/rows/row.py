"""One row's columns: found by any spelling or by a path, and remembered once used."""

import re
from functools import lru_cache
from string import Formatter
from typing import Any, Self

from lora_ffn.config.data import FormatOptions
from lora_ffn.data.columns import KNOWN_COLUMNS, plain_name
from lora_ffn.data.rows.keys import Findings, is_filled, structure
from lora_ffn.data.values import InvalidRow, as_text, is_null
from lora_ffn.errors import LoraFfnError, did_you_mean


@lru_cache
def template_parts(template: str) -> list[tuple[str, str | None]]:
    try:
        parts = list(Formatter().parse(template))
    except ValueError:
        parts = []
    if not any(name for _, name, _, _ in parts) or any(name == "" or spec or cast for _, name, spec, cast in parts):
        raise LoraFfnError(
            '--prompt-template must name columns in braces, as in "Translate {text}". Write {{ and }} for real braces.'
        )
    return [(literal, name) for literal, name, _, _ in parts]


def named_columns(options: FormatOptions) -> list[str]:
    """The columns and paths that the options name."""
    fields = [name for _, name in template_parts(options.prompt_template)] if options.prompt_template else []
    replies = (options.completion_column, options.chosen_column, options.rejected_column, options.label_column)
    return [name for name in (options.prompt_column, *replies, options.text_column, *fields) if name]


@lru_cache(maxsize=4096)
def path_steps(path: str) -> tuple[str, ...]:
    """answers.text.0 and answers.text[0] are the same path."""
    return tuple(path.replace("[", ".").replace("]", "").split("."))


class Row:
    """`fields` are keyed by the name to show: a column's own, or the path of a key that was lifted out of one."""

    def __init__(self, fields: dict[Any, Any], named: list[str], lifted: dict[str, str] | None = None) -> None:
        self.fields = {str(name): value for name, value in fields.items()}
        self.lifted = lifted or {}
        self.names: dict[str, str] = {}
        for name, value in self.fields.items():
            if not is_null(value) and (other := self.names.setdefault(self.key(name), name)) != name:
                if self.key(name) in KNOWN_COLUMNS or name.casefold().split() == other.casefold().split():
                    raise InvalidRow(f'"{other}" and "{name}" are the same name. Rename one.')
                self.names[f" {name}"] = name  # userId beside user_id: no plain name has a space
        self.named = named
        self.reserved = {found[0] for path in named if (found := self._find(path))}
        """The columns that an option names. They have no other meaning."""
        self.used: set[str] = set()
        self.findings = Findings()

    def key(self, name: str) -> str:
        return self.lifted.get(name) or plain_name(name)

    def lift(self, name: str, inner: dict[str, Any]) -> Self:
        """The row with the keys of `inner` as columns, in place of the column `name` and of any so named."""
        keys = {f"{name}.{key}": plain_name(key) for key, value in inner.items() if not is_null(value)}
        outer = {k: v for k, v in self.fields.items() if k != name and (self.key(k) not in keys.values())}
        row = type(self)(outer | {f"{name}.{k}": v for k, v in inner.items()}, self.named, self.lifted | keys)
        hidden = [k for k in self.fields if k != name and k not in outer and is_filled(self.fields[k])]
        row.findings.unused = self.findings.unused + hidden
        return row

    def among(self, candidates: tuple[str, ...]) -> list[str]:
        return [self.names[key] for key in candidates if key in self.names and self.names[key] not in self.reserved]

    def filled(self, candidates: tuple[str, ...]) -> list[str]:
        return [name for name in self.among(candidates) if is_filled(self.fields[name])]

    def holding(self, candidates: tuple[str, ...]) -> list[str]:
        """As `filled`, for columns in which a table's "[]" means nothing."""
        return [name for name in self.among(candidates) if is_filled(structure(self.fields[name]))]

    def spare(self) -> dict[str, Any]:
        return {n: self.fields[n] for n in self.names.values() if n not in self.reserved and n not in self.used}

    def unused(self) -> tuple[str, ...]:
        columns = [name for name, value in self.spare().items() if is_filled(value)]
        return tuple(dict.fromkeys(columns + self.findings.unused))

    def take(self, name: str) -> Any:
        self.used.add(name)
        return self.fields[name]

    def text(self, name: str) -> str:
        return as_text(self.take(name), name)

    def _find(self, path: str) -> tuple[str, tuple[str, ...]] | None:
        """The column in which a path starts, and its other steps. The longest name wins."""
        if not is_null(self.fields.get(path)):
            return path, ()
        steps = path_steps(path)
        for size in range(len(steps), 0, -1):
            for start in (path, ".".join(steps)) if size == len(steps) else (".".join(steps[:size]),):
                key = plain_name(start)
                if name := self.names.get(key) or next((n for n in self.fields if plain_name(n) == key), None):
                    return name, steps[size:]
        return None

    def has(self, path: str) -> bool:
        return self._find(path) is not None

    def pick(self, path: str, option: str) -> tuple[str, Any]:
        """The name to show and the value, for the column or the path that an option names."""
        if not (found := self._find(path)):
            hint = did_you_mean(path_steps(path)[0], self.fields)
            raise InvalidRow(f'there is no column "{path}" ({option}). The columns are {_listing(self.fields)}.{hint}')
        name, steps = found
        value = self.take(name)
        for step in steps:
            value = structure(value)
            if isinstance(value, dict) and (keys := [k for k in value if plain_name(k) == plain_name(step)]):
                value = value[step if step in value else keys[0]]
            elif isinstance(value, list) and re.fullmatch(r"-?\d+", step) and -len(value) <= int(step) < len(value):
                value = value[int(step)]
            elif value is not None:
                raise InvalidRow(f'"{name}" has no "{step}" ({option} {path}). {_contents(value)}')
            name = f"{name}.{step}"
        return name, value

    def unclear(self, why: str) -> InvalidRow:
        return InvalidRow(
            f"{why} The columns are {_listing(self.fields)}. Pass --prompt-column (or --prompt-template, for several) "
            "and --completion-column, or --text-column for plain text. Each takes a path too: answers.text.0."
        )

    def only(self, candidates: tuple[str, ...], what: str) -> str:
        """The one column that can be the prompt, or the reply."""
        found = self.among(candidates)
        found = found or [n for n in self.fields if self.key(n) in candidates and n not in self.reserved][:1]
        if len(found) != 1:
            which = " or ".join(f'"{name}"' for name in found)
            raise self.unclear(f"the {what} could be {which}." if found else f"no column is named like a {what}.")
        return found[0]


def _listing(fields: dict[Any, Any]) -> str:
    return ", ".join(f'"{str(name)[:60]}"' for name in list(fields)[:30]) or "none"


def _contents(value: Any) -> str:
    if isinstance(value, dict):
        return f"Its keys are {_listing(value)}."
    return f"It is a list of {len(value)}, counted from 0." if isinstance(value, list) else "It is a single value."
