"""How to read the rows that a run is asked about."""

import logging
from pathlib import Path
from typing import Any

from lora_ffn.config.data import DataOptions, SourceOptions
from lora_ffn.data.sources import find_sources
from lora_ffn.inference.load import Target, part

_COLUMNS = ("prompt_column", "prompt_template", "completion_column", "text_column")


def rows_or_paths(data: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Rows in memory stay apart; names of files join the options."""
    names = data if isinstance(data, list | tuple) and data else [data]
    return (None, options | {"data": data}) if isinstance(names[0], str | Path) else (data, options)


def data_options(target: Target, source: SourceOptions, rows: Any) -> DataOptions:
    """The target's format over these rows. A run's columns do not apply to data that has none of them."""
    options = DataOptions(**part(SourceOptions, source).model_dump(), **target.format.model_dump(), eval_fraction=0)
    named = [f"{{{name}}}" for name in (options.prompt_column, options.completion_column, options.text_column) if name]
    remembered = _squeezed("".join(named) + (options.prompt_template or ""))
    if not remembered or any(getattr(source, name) for name in _COLUMNS):
        return options
    first = next((fields for file in find_sources(options, rows) for _, fields in file.rows()), None)
    if not isinstance(first, dict | list) or any(f"{{{_squeezed(name)}}}" in remembered for name in first):
        return options
    if options.prompt_template:
        logging.getLogger(__name__).warning("The data has none of the run's columns, so its prompt template is unused.")
    return options.replace(**dict.fromkeys(_COLUMNS))


def _squeezed(name: Any) -> str:
    return "".join(str(name).casefold().replace("_", " ").split())
