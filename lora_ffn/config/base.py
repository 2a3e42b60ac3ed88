"""What all option classes share: validation with readable errors, and YAML files."""

from functools import cached_property
from os import PathLike, fspath
from pathlib import Path
from typing import Any, Self, get_args, get_origin

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError

from lora_ffn.config.peers import our_option
from lora_ffn.errors import LoraFfnError, did_you_mean


def flag(name: str) -> str:
    """The command-line spelling of an option."""
    return "--json" if name == "as_json" else "--" + name.replace("_", "-")


def _spelt_loosely(value: Any, annotation: Any) -> Any:
    """A path where text is wanted, and a lone value where a list is."""
    if isinstance(value, list | tuple):
        return [fspath(item) if isinstance(item, PathLike) else item for item in value]
    value = fspath(value) if isinstance(value, PathLike) else value
    takes_list = any(get_origin(kind) is list for kind in (annotation, *get_args(annotation)))
    return [value] if takes_list and isinstance(value, str | int | float) else value


def _read_yaml(path: str | Path) -> dict[str, Any]:
    """Values stay text, as a flag's do, and take the option's type. YAML's own rules make `on` True and `010` eight."""
    try:
        root = yaml.compose(Path(path).read_bytes(), yaml.SafeLoader) or yaml.MappingNode("", [])
        if not isinstance(root, yaml.MappingNode):
            raise LoraFfnError(f'{path} must hold one "option: value" a line.')
        values: dict[str, Any] = {}
        for key, node in root.value:
            name = str(key.value).replace("-", "_")
            if name in values:
                raise LoraFfnError(f'{path}, line {key.start_mark.line + 1}: "{key.value}" is set twice.')
            typed = isinstance(node, yaml.MappingNode) or node.tag.endswith(":null")
            values[name] = (yaml.SafeLoader if typed else yaml.BaseLoader)("").construct_object(node, deep=True)
        return values
    except (OSError, yaml.YAMLError) as error:
        raise LoraFfnError(f"Cannot read {path}: {error}") from None


class Options(BaseModel):
    """Frozen, validated options. A bad value or an unknown name raises `LoraFfnError`."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )

    def __init__(self, **values: Any) -> None:
        for name, info in type(self).model_fields.items():
            if name in values:
                values[name] = _spelt_loosely(values[name], info.annotation)
        try:
            super().__init__(**values)
        except ValidationError as error:
            problem = error.errors()[0]
            name = str(next(iter(problem["loc"]), ""))
            if problem["type"] == "extra_forbidden":
                peer = our_option(name, fields := type(self).model_fields)
                hint = f' Here it is "{peer[0]}".{peer[1]}' if peer else did_you_mean(name, fields)
                message = f'There is no option "{name}".{hint}'
            elif problem["type"] == "missing":
                message = f"{flag(name)} is required."
            elif not name:  # a rule over several options
                message = problem["msg"].removeprefix("Value error, ")
            else:
                message = f'{flag(name)} cannot be "{problem["input"]}". {problem["msg"]}.'
            raise LoraFfnError(message) from None

    @cached_property  # so that, unlike a field, it is neither stored nor compared
    def config_file(self) -> Path | None:
        """The YAML file that these options came from."""
        return None

    def read_from(self, path: Path | None) -> Self:
        vars(self)["config_file"] = path
        return self

    def replace(self, **changes: Any) -> Self:
        """A validated copy with some options changed."""
        return type(self)(**self.model_dump(exclude_unset=True) | changes).read_from(self.config_file)

    @classmethod
    def part_of(cls, options: "Options", **changes: Any) -> Self:
        """The fields of `options` that this class has."""
        return cls(**options.model_dump(include=set(cls.model_fields)) | changes)

    @classmethod
    def from_yaml(cls, path: str | Path, **overrides: Any) -> Self:
        """Options from a YAML mapping, whose keys are spelt with dashes or underscores."""
        values = _read_yaml(path)
        try:
            return cls(**values | overrides).read_from(Path(path))
        except LoraFfnError as error:
            raise LoraFfnError(f"{path}: {error}") from None
