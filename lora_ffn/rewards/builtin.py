"""The built-in rewards. Each gives 1 or 0 to a reply's answer, which is its text without any reasoning."""

import json
import re
from collections.abc import Callable
from decimal import Decimal
from pathlib import Path
from typing import Any, NoReturn

from lora_ffn.data.read.files import open_text
from lora_ffn.errors import LoraFfnError

Check = Callable[[str, str], bool]
"""Of a reply's answer and the row's own, which is empty if it has none."""

# A minus sign directly after a word or a number is a hyphen or a subtraction.
_NUMBER = re.compile(r"(?:(?<![\w)])[-−]\$?)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)")


def last_number(text: str) -> Decimal | None:
    numbers = _NUMBER.findall(text)
    return Decimal(re.sub("[,$]", "", numbers[-1]).replace("−", "-")) if numbers else None


def _exact_match(answer: str, expected: str) -> bool:
    return answer == expected


def _final_number(answer: str, expected: str) -> bool:
    return last_number(answer) == last_number(expected)


def _regex(pattern: str) -> Check:
    if not pattern:
        raise LoraFfnError(r"The reward regex needs its pattern, as in --reward 'regex:^\d+$'.")
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise LoraFfnError(f"--reward regex: {pattern!r} is not a regular expression: {error}.") from None
    return lambda answer, _: bool(compiled.search(answer))


def _not_json(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


def _json(schema_file: str) -> Check:
    validator = _validator(schema_file) if schema_file else None

    def check(answer: str, _: str) -> bool:
        try:
            value = json.loads(answer, parse_constant=_not_json)
        except (ValueError, RecursionError):
            return False
        # Without a schema, a lone digit would be the easiest way to score.
        return validator.is_valid(value) if validator else isinstance(value, dict | list)

    return check


def _validator(schema_file: str) -> Any:
    from jsonschema import SchemaError
    from jsonschema.validators import validator_for
    from referencing import Registry

    try:
        with open_text(Path(schema_file).expanduser(), "utf-8") as file:
            schema = json.load(file)
        if not isinstance(schema, dict) or not isinstance(schema.get("$schema", ""), str):
            raise ValueError('it must be an object, such as {"type": "array"}')
        (kind := validator_for(schema)).check_schema(schema)
    except (OSError, ValueError, RecursionError, SchemaError) as error:
        problem = str(error).splitlines()[0]
        raise LoraFfnError(f"--reward json: cannot read a JSON schema from {schema_file}: {problem}") from None
    return kind(schema, registry=Registry())  # an empty one, so that no $ref is fetched


# Those that compare, each with what it must find in the row's own answer.
COMPARISONS: dict[str, tuple[Check, Callable[[str], Any], str]] = {
    "exact_match": (_exact_match, bool, "an answer"),
    "final_number": (_final_number, lambda expected: last_number(expected) is not None, "an answer with a number"),
}
# Those that need no answer, each made from the text after its colon.
FORMS: dict[str, Callable[[str], Check]] = {"regex": _regex, "json": _json}
