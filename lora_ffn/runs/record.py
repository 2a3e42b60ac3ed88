"""run.json, the record in a run folder. docs/run-folder.md describes the format."""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from lora_ffn.config.data import FormatOptions, RowKind
from lora_ffn.config.history import in_effect
from lora_ffn.config.train import TrainConfig
from lora_ffn.errors import LoraFfnError
from lora_ffn.storage import parse_json, reading, write_json

FORMAT_VERSION = 1
RECORD = "run.json"
WEIGHTS = "adapter_model.safetensors"
LOG = "metrics.jsonl"
CURVE = "loss.png"
CHECKPOINTS = "checkpoints"
# What every command relies on in a record's mappings. The card and the result check the rest as they read it.
_REQUIRED: dict[str, dict[str, Any]] = {
    "settings": {"model": str, "dtype": str},
    "format": {"system": str | None},
    "base": {"name": str, "revision": str | None, "fingerprint": str | None},
    "adapter": {"trainable": int},
    "versions": {"lora-ffn": str},
    "results": {"kept_step": int},
}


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
    inputs: list[str] = field(default_factory=list)
    """The absolute paths of the files that the tokens came from. The oldest runs list none."""
    row_kind: RowKind = "replies"
    reference: dict[str, str] | None = None
    """The absolute `path` and the `fingerprint` of the adapter that the objective measures against, if there is one."""
    format_version: int = FORMAT_VERSION

    def write(self, folder: Path) -> None:
        write_json(folder / RECORD, asdict(self))


def is_run(folder: str | Path) -> bool:
    """Whether a run, finished or not, lives in this folder."""
    return (Path(folder) / RECORD).is_file()


def read_run(folder: str | Path) -> RunRecord:
    """Options that are newer than the run are filled in, with the values that it had in effect."""
    path = Path(folder) / RECORD
    if not is_run(folder):
        raise LoraFfnError(f"{folder} is not a run folder: it has no {RECORD}. Name the --output of a training run.")
    with reading(path):
        values = parse_json(path, "format_version")
        if (version := values["format_version"]) <= FORMAT_VERSION:
            return _record(values)
    raise LoraFfnError(
        f"{path} has format version {version}, and this lora_ffn reads up to {FORMAT_VERSION}. Upgrade lora_ffn."
    )


def _record(values: dict[str, Any]) -> RunRecord:
    record = TypeAdapter(RunRecord).validate_python(values)
    for name, kinds in _REQUIRED.items():
        for key, kind in kinds.items() if record.results or name != "results" else ():
            if not isinstance(values[name].get(key, NotImplemented), kind):
                raise ValueError(f'"{name}" has no valid "{key}"')
    settings, format_ = in_effect(TrainConfig, record.settings), in_effect(FormatOptions, record.format)
    TrainConfig(**settings)
    FormatOptions(**format_)
    return replace(record, settings=record.settings | settings, format=format_)
