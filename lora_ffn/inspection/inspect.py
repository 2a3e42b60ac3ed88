"""Measure a run or a model, and draw the result."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from lora_ffn.config.inspect import InspectConfig
from lora_ffn.errors import LoraFfnError
from lora_ffn.inspection.measure import Inspection, measure
from lora_ffn.inspection.report import draw_activity
from lora_ffn.loading.arguments import resolve_args
from lora_ffn.loading.target import find_target
from lora_ffn.outputs.files import check_file
from lora_ffn.storage import new_path


def inspect(
    target: str | Path | InspectConfig | None = None,
    *,
    model: Any = None,
    tokenizer: Any = None,
    data: Any = None,
    **options: Any,
) -> Inspection:
    """Measure the feed-forward blocks of a run, a named model or a loaded `model`, layer by layer.

    `options` are the fields of `InspectConfig`. Without `data`, a run is measured on its held-out rows.
    """
    config, given = resolve_args(InspectConfig, target, options, model, tokenizer, data)
    picture = Path(config.output) if config.output else None
    if picture and picture.suffix.lower() != ".png":
        raise LoraFfnError(f"--output names the picture, so it must end in .png, and {picture} does not.")
    found = find_target(config, given.model, tokenizer)
    if picture:
        check_file(picture, "--output", config, found.record, overwrite=config.overwrite)
    result = replace(measure(found, config, given), picture=picture)
    if picture:
        with new_path(picture, overwrite=config.overwrite) as draft:
            draw_activity(result, draft)
    return result
