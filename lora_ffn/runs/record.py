"""run.json, the record in a run folder. docs/run-folder.md describes the format."""

import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from pydantic import TypeAdapter, ValidationError

from lora_ffn.config.data import FormatOptions
from lora_ffn.config.history import in_effect
from lora_ffn.config.train import TrainConfig
from lora_ffn.errors import LoraFfnError

FORMAT_VERSION = 1
RECORD = "run.json"
WEIGHTS = "adapter_model.safetensors"
LOG = "metrics.jsonl"
CURVE = "loss.png"
CHECKPOINTS = "checkpoints"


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
    format_version: int = FORMAT_VERSION

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=2, ensure_ascii=False) + "\n"


class _Settings(TypedDict):
    model: str
    dtype: str


class _Base(TypedDict):
    name: str
    revision: str | None
    fingerprint: str | None


class _Adapter(TypedDict):
    rank: int
    alpha: float
    matrices: list[str]
    trainable: int
    formula: str
    formula_with_numbers: str


class _Results(TypedDict):
    kept_step: int
    eval_loss_before: float | None
    eval_loss: float | None
    stopped_early: bool
    seconds: float
    tokens_per_second: float
    peak_memory: int


_Versions = TypedDict("_Versions", {"lora-ffn": str})


class _Required(TypedDict):
    """What the commands rely on inside a record's mappings."""

    settings: _Settings
    base: _Base
    adapter: _Adapter
    versions: _Versions
    results: NotRequired[_Results]


def is_run(folder: str | Path) -> bool:
    """Whether a run, finished or not, lives in this folder."""
    return (Path(folder) / RECORD).is_file()


def read_run(folder: str | Path) -> RunRecord:
    """Options that are newer than the run are filled in, with the values that it had in effect."""
    path = Path(folder) / RECORD
    if not is_run(folder):
        raise LoraFfnError(f"{folder} is not a run folder: it has no {RECORD}. Name the --output of a training run.")
    try:
        values = json.loads(path.read_bytes())
        if (version := values["format_version"]) <= FORMAT_VERSION:
            return _record(values)
    except ValidationError as error:
        first = error.errors()[0]
        problem = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
    except (OSError, ValueError, KeyError, TypeError, RecursionError, LoraFfnError) as error:
        problem = f"{type(error).__name__}: {error}"
    else:
        raise LoraFfnError(
            f"{path} has format version {version}, and this lora_ffn reads up to {FORMAT_VERSION}. Upgrade lora_ffn."
        )
    raise LoraFfnError(f"Cannot read {path} ({problem}). Restore it from a copy or from a checkpoint.")


def _record(values: dict[str, Any]) -> RunRecord:
    record = TypeAdapter(RunRecord).validate_python(values)
    TypeAdapter(_Required).validate_python(
        {name: value for name, value in values.items() if value or name != "results"}, strict=True
    )
    settings, format_ = in_effect(TrainConfig, record.settings), in_effect(FormatOptions, record.format)
    TrainConfig(**settings)
    FormatOptions(**format_)
    if not record.format:
        raise ValueError('"format" is empty')
    return replace(record, settings=record.settings | settings, format=format_)
