"""What all option classes share: validation with readable errors, and YAML files."""

from os import PathLike, fspath
from pathlib import Path
from typing import Any, Self

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError

from lora_ffn.errors import LoraFfnError, did_you_mean


def flag(name: str) -> str:
    """The command-line spelling of an option."""
    return "--" + name.replace("_", "-")


class Options(BaseModel):
    """Frozen, validated options. A bad value or an unknown name raises `LoraFfnError`."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )

    def __init__(self, **values: Any) -> None:
        try:
            super().__init__(**{name: fspath(v) if isinstance(v, PathLike) else v for name, v in values.items()})
        except ValidationError as error:
            problem = error.errors()[0]
            name = str(problem["loc"][0])
            if problem["type"] == "extra_forbidden":
                message = f'There is no option "{name}".{did_you_mean(name, type(self).model_fields)}'
            elif problem["type"] == "missing":
                message = f"{flag(name)} is required."
            else:
                message = f"{flag(name)} cannot be {problem['input']!r}. {problem['msg']}."
            raise LoraFfnError(message) from None

    def replace(self, **changes: Any) -> Self:
        """A validated copy with some options changed."""
        return type(self)(**self.model_dump(exclude_unset=True) | changes)

    @classmethod
    def from_yaml(cls, path: str | Path, **overrides: Any) -> Self:
        """Options from a YAML mapping, whose keys are spelt with dashes or underscores."""
        try:
            values = yaml.safe_load(Path(path).read_bytes()) or {}
        except (OSError, yaml.YAMLError) as error:
            raise LoraFfnError(f"Cannot read {path}: {error}") from None
        if not isinstance(values, dict):
            raise LoraFfnError(f'{path} must hold one "option: value" a line.')
        try:
            return cls(**{str(key).replace("-", "_"): value for key, value in values.items()} | overrides)
        except LoraFfnError as error:
            raise LoraFfnError(f"{path}: {error}") from None
