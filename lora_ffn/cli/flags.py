"""Derive command-line flags from a class of options."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import field, make_dataclass
from typing import Annotated, Any, get_args, get_origin

import tyro
from pydantic.fields import FieldInfo

from lora_ffn.config.base import Options, flag
from lora_ffn.config.peers import our_option
from lora_ffn.errors import LoraFfnError

_POSITIONAL = ("target", "others")
_JSON: Any = tyro.constructors.PrimitiveConstructorSpec(
    nargs=1,
    metavar="JSON",
    instance_from_str=lambda words: json.loads(words[0]),
    is_instance=lambda value: True,
    str_from_instance=lambda value: [json.dumps(value)],
)


def _argument(name: str, info: FieldInfo) -> tuple[str, Any, Any]:
    """A dataclass field for tyro. Whether it is required, and its limits, are checked after a config file is read."""
    kind: Any = info.annotation
    default = None if info.is_required() else info.get_default(call_default_factory=True)
    hint = "(required)" if info.is_required() else "" if default in (None, []) else None
    marks: list[Any] = [tyro.conf.arg(name=flag(name)[2:], help=info.description, help_behavior_hint=hint)]
    if any(get_origin(member) is dict for member in (kind, *get_args(kind))):
        marks.append(_JSON)
    if name in _POSITIONAL:
        marks = [tyro.conf.arg(metavar="RUN", help=info.description, help_behavior_hint=hint), tyro.conf.Positional]
    return name, Annotated[kind | None if default is None else kind, *marks], field(default_factory=lambda: default)


def parse[T: Options](options: type[T], words: Sequence[str], program: str) -> T:
    """Options from the flags that were given, over those in the `--config` file."""
    for name in (word[2:].partition("=")[0] for word in words if word.startswith("--")):
        if name.replace("-", "_") not in options.model_fields and (peer := our_option(name, options.model_fields)):
            raise LoraFfnError(f"There is no option --{name}. Here it is {flag(peer[0])}.{peer[1]}")
    config = FieldInfo(annotation=str, default=None, description="A YAML file of these options. Flags override it.")
    fields = [_argument(name, info) for name, info in {"config": config, **options.model_fields}.items()]
    values: Any = tyro.cli(
        make_dataclass("Flags", fields),
        args=words,
        prog=program,
        description=options.__doc__,
        config=[tyro.conf.DisallowNone],
    )
    spelt = Counter(word.partition("=")[0].replace("_", "-") for word in words)
    given = {
        name: getattr(values, name)
        for name in options.model_fields
        if {flag(name), flag(f"no_{name}")} & spelt.keys()
        or (name in _POSITIONAL and getattr(values, name) not in (None, []))
    }
    for name, value in given.items():
        if isinstance(value, list) and spelt[flag(name)] > 1:  # only the last would count
            raise LoraFfnError(f"{flag(name)} is given more than once. Put all its values after one {flag(name)}.")
    return options(**given) if values.config is None else options.from_yaml(values.config, **given)
