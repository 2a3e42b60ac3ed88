"""run.json, the record in a run folder. docs/run-folder.md describes the format."""

import json
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from lora_ffn.errors import LoraFfnError

FORMAT_VERSION = 1
RECORD = "run.json"


@dataclass(frozen=True)
class RunRecord:
    settings: dict[str, Any]
    """The resolved `TrainConfig`."""
    format: dict[str, Any]
    """The resolved `FormatOptions`. The chat template is the saved tokenizer's."""
    base: dict[str, Any]
    """The base model's `name` (hub name or absolute path), `revision`, and what `identity.identify` records."""
    stop_ids: list[int]
    adapter: dict[str, Any]
    """The `AdapterPlan`: rank, alpha, matrices, formula and counts."""
    versions: dict[str, str]
    data_fingerprint: str
    schedule: dict[str, int] = field(default_factory=dict)
    """The training `rows`, and the `steps` and `warmup_steps` that the settings make of them."""
    left_out: dict[str, int] = field(default_factory=dict)
    """The number of rows left out for each reason."""
    unused_columns: list[str] = field(default_factory=list)
    results: dict[str, Any] = field(default_factory=dict)
    """Empty until the run has finished."""
    format_version: int = FORMAT_VERSION

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=2, ensure_ascii=False) + "\n"


def is_run(folder: str | Path) -> bool:
    """Whether a run, finished or not, lives in this folder."""
    return (Path(folder) / RECORD).is_file()


def read_run(folder: str | Path) -> RunRecord:
    path = Path(folder) / RECORD
    if not is_run(folder):
        raise LoraFfnError(f"{folder} is not a run folder: it has no {RECORD}. Name the --output of a training run.")
    try:
        values = json.loads(path.read_bytes())
        if values["format_version"] > FORMAT_VERSION:
            raise LoraFfnError(
                f"{path} has format version {values['format_version']}, and this lora_ffn reads up to "
                f"{FORMAT_VERSION}. Upgrade lora_ffn."
            )
        return RunRecord(**{entry.name: values[entry.name] for entry in fields(RunRecord) if entry.name in values})
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise LoraFfnError(
            f"Cannot read {path} ({type(error).__name__}: {error}). Restore it from a copy or from a checkpoint."
        ) from None
