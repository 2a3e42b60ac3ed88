"""How to read the rows that a run is asked about."""

import logging
from functools import partial
from typing import Any

import numpy as np

from lora_ffn.config.data import DataOptions, FormatOptions, RowKind, SourceOptions
from lora_ffn.data.corpus import Corpus
from lora_ffn.data.prepare import PreparedData, prepare
from lora_ffn.data.read.sources import find_sources
from lora_ffn.data.rows.nested import has_any_column
from lora_ffn.data.rows.row import named_columns
from lora_ffn.errors import LoraFfnError
from lora_ffn.loading.arguments import resolve_args
from lora_ffn.loading.target import Target

_COLUMNS = ("prompt_template", *(name for name in FormatOptions.model_fields if name.endswith("_column")))
_FROM_PYTHON = (
    "This run's rows came from Python, and it keeps no copy of them. Pass the rows to score: data= from Python, or "
    "a file as --data."
)
_CHANGED = (
    "Cannot rebuild the run's held-out rows: its data has changed or came from Python, or the format options "
    "differ from the run's. Pass --data."
)

log = logging.getLogger(__name__)


def tokenize(data: Any, tokenizer: Any, **options: Any) -> PreparedData:
    """The `train` and `held_out` rows that `finetune` would use. `options` are the fields of `DataOptions`."""
    config, given = resolve_args(DataOptions, None, options, data=data, eval_data=options.pop("eval_data", None))
    prepared = prepare(config, tokenizer, context_length=None, rows=given.rows, eval_rows=given.eval_rows)
    for notice in prepared.notices:
        log.warning("%s", notice)
    return prepared


def read_rows(
    target: Target, config: SourceOptions, rows: Any, kind: RowKind | None = None
) -> tuple[Corpus, dict[str, int]]:
    """The rows that were given, or else the run's held-out rows, and the count of those left out by reason.

    They are read as this `kind`, or by default as the one that they show or that the run trained on.
    """
    read = partial(prepare, tokenizer=target.tokenizer, context_length=target.context, vocabulary=target.vocabulary)
    if config.data or rows is not None:
        options = data_options(target, config, rows)
        prepared = read(_for_prompts(options) if kind == "prompts" else options, rows=rows, kind=kind)
        for notice in prepared.notices:
            log.warning("%s", notice)
        return prepared.train, prepared.left_out
    if (record := target.record) is None:
        raise LoraFfnError("There are no rows. Pass --data.")
    trained = {name: value for name, value in record.settings.items() if name in DataOptions.model_fields}
    options = DataOptions(**trained | target.format.model_dump())
    if options.system == record.format.get("system") and not (trained.get("system") or trained.get("system_file")):
        options = options.replace(system=None)  # it came from the rows, and is found there again
    # A run without files had the demo or rows from Python. A checkpoint has no results to say which.
    from_python = not options.data and not record.results.get("demo")
    try:
        prepared = read(options, fingerprints=[record.data_fingerprint], kind=record.row_kind)
    except LoraFfnError as error:
        problem = _FROM_PYTHON if from_python else f"Cannot read the run's held-out rows again, so pass --data. {error}"
        raise LoraFfnError(problem) from None
    if prepared.fingerprint != record.data_fingerprint:
        raise LoraFfnError(_FROM_PYTHON if from_python else _CHANGED)
    if prepared.held_out is None:
        raise LoraFfnError("This run held out no rows. Pass --data.")
    if kind in (None, record.row_kind):
        return prepared.held_out, {}
    again = read(_for_prompts(options).replace(eval_fraction=0, data_weights=[]), kind=kind)
    found = again.held_out or again.train
    if not len(same := np.flatnonzero(np.isin(found.groups, prepared.held_out.groups))):
        raise LoraFfnError(f"The run's held-out rows cannot be read as {kind}. Pass --data.")
    return found.select(same), {}


def _for_prompts(options: DataOptions) -> DataOptions:
    """Without what a run's own objective made of the replies."""
    return options.replace(chosen_column=None, rejected_column=None, label_column=None, learn="replies")


def data_options(target: Target, source: SourceOptions, rows: Any) -> DataOptions:
    """The target's format over these rows. A run's columns do not apply to data that has none of them."""
    options = DataOptions(**SourceOptions.part_of(source).model_dump(), **target.format.model_dump(), eval_fraction=0)
    named = named_columns(options)
    if not named or any(getattr(source, name) for name in _COLUMNS):
        return options
    first = next((fields for file in find_sources(options, rows) for _, fields in file.rows()), None)
    if not isinstance(first, dict | list) or (isinstance(first, dict) and has_any_column(first, named)):
        return options
    if options.prompt_template:
        log.warning("The data has none of the run's columns, so its prompt template is unused.")
    return options.replace(**dict.fromkeys(_COLUMNS))
