"""Answers in JSON: whether they parse, and which of their fields are right."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NoReturn

from lora_ffn.evaluation.metrics import SHARE, Measured, mean_where

MOST_FIELDS = 30  # with figures of their own. Keys that are data, as in a word count, have no end.
JSON_SHARE = 0.9  # of the references, for the answers to count as JSON
_FENCED = re.compile(r"```(?:json)?\s*(.*?)\s*```", re.DOTALL)

Fields = dict[tuple[str, ...], str]
"""Each value that is no object, spelt in one way, by the keys that lead to it."""


def parse_fields(text: str, *, fenced: bool = True) -> Fields | None:
    """None unless the text is one JSON object or array. With `fenced`, a Markdown code block may be around it."""
    if fenced and (block := _FENCED.fullmatch(text)):
        text = block[1]
    try:
        value = json.loads(text, parse_constant=_not_json, parse_float=_number)
        return _flattened(value, ()) if isinstance(value, dict | list) else None
    except (ValueError, RecursionError):
        return None


def _not_json(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


def _number(spelling: str) -> float | int:
    return int(value) if (value := float(spelling)).is_integer() else value


def _flattened(value: Any, path: tuple[str, ...]) -> Fields:
    if isinstance(value, dict) and (value or not path):
        return {inner: leaf for key, item in value.items() for inner, leaf in _flattened(item, (*path, key)).items()}
    return {path: json.dumps(value, sort_keys=True)}  # as text, since Python holds true equal to 1


def are_json(references: Sequence[str]) -> bool:
    return sum(parse_fields(text) is not None for text in references) >= JSON_SHARE * len(references)


def score_fields(texts: Sequence[str], references: Sequence[Sequence[str]], units: Sequence[int]) -> Measured:
    """A field counts where the reference or the reply has it, so one that is missing or made up is wrong.

    A reply is compared with the reference that it matches best. Prompts with no reference in JSON do not count.
    """
    valid: list[float | None] = []
    verdicts: list[dict[tuple[str, ...], bool] | None] = []
    seen: Counter[tuple[str, ...]] = Counter()
    for text, choices in zip(texts, references, strict=True):
        wanted = [fields for choice in choices if (fields := parse_fields(choice)) is not None]
        written = parse_fields(text, fenced=any(map(_FENCED.fullmatch, choices)))
        seen.update(path for fields in wanted for path in fields if path)
        valid.append(float(written is not None) if wanted else None)
        verdicts.append(max((_verdict(written, fields) for fields in wanted), key=_share_right, default=None))

    rows: dict[str, list[float | None]] = {
        "json_valid": valid,
        "json_match": [None if verdict is None else float(all(verdict.values())) for verdict in verdicts],
        "field_accuracy": [None if verdict is None else _share_right(verdict) for verdict in verdicts],
    }
    common = dict(seen.most_common(MOST_FIELDS))
    for path in (path for path in seen if path in common):
        rows[_name(path)] = [float(verdict[path]) if verdict and path in verdict else None for verdict in verdicts]
    rows = {name: values for name, values in rows.items() if set(values) != {None}}
    return Measured({name: mean_where(values, units, limits=SHARE) for name, values in rows.items()}, rows)


def _verdict(written: Fields | None, wanted: Fields) -> dict[tuple[str, ...], bool]:
    if written is None:
        return dict.fromkeys(wanted or [()], False)
    return {path: written.get(path) == wanted.get(path) for path in wanted | written}


def _share_right(verdict: dict[tuple[str, ...], bool]) -> float:
    return sum(verdict.values()) / len(verdict) if verdict else 1.0


def _name(path: tuple[str, ...]) -> str:
    return "field/" + ".".join(json.dumps(key, ensure_ascii=False) if "." in key else key for key in path)
