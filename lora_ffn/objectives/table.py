"""The built-in objectives. A new one is a file, an entry here, and its name and options in config/objective.py."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from lora_ffn.config.base import flag
from lora_ffn.config.data import RowKind
from lora_ffn.config.objective import ObjectiveOptions
from lora_ffn.config.train import TrainConfig
from lora_ffn.data.prepare import PreparedData
from lora_ffn.errors import LoraFfnError
from lora_ffn.loading.arguments import Given
from lora_ffn.objectives import Objective, grpo
from lora_ffn.objectives.checks import check_labels, fading
from lora_ffn.objectives.context import MakeWork, Work
from lora_ffn.objectives.dpo import dpo
from lora_ffn.objectives.ipo import ipo
from lora_ffn.objectives.kto import kto
from lora_ffn.objectives.orpo import orpo
from lora_ffn.objectives.pairs import PairLoss, on_pairs
from lora_ffn.objectives.simpo import simpo
from lora_ffn.objectives.supervised import supervised
from lora_ffn.runs.log import Step


@dataclass(frozen=True)
class Entry:
    rows: RowKind
    bind: Callable[[TrainConfig, PreparedData, Given], MakeWork]
    """Called once, before any weights load. It may refuse the options or the data, or add to the data's notices."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """For any options that are None. One of `ObjectiveOptions` that is not listed here is refused."""
    lr_shares: Mapping[str, float] = field(default_factory=dict)
    """By optimizer, the default rate as a share of supervised training's."""
    has_reference: bool = False
    """It measures against the model that the run starts from, so --init-adapter must not change under the run."""
    shown: tuple[str, ...] = ("loss",)
    """The figures that the progress line and the held-out summary show, in order."""
    watch: Callable[[list[Step], TrainConfig, bool], dict[str, str]] = lambda log, config, finished: {}
    """Called on every process after each step. Returns warnings, each shown once for its key, or raises to stop."""


def _plain(objective: Objective) -> Callable[..., MakeWork]:
    return lambda *_: lambda rows, context: Work(objective(list(rows), context.policy))


def _preference(rows: RowKind, bind: Callable[..., MakeWork], has_reference: bool, **defaults: float) -> Entry:
    defaults = {"beta": 0.1, "sft_weight": 0.0} | defaults
    shown = ("loss", "reward_accuracy", "reward_margin")
    shares = {"muon": 0.01, "adamw": 0.1}  # about one rate for both. docs/preferences.md has the evidence.
    return Entry(rows, bind, defaults, shares, has_reference, shown, partial(fading, has_reference))


def _pairs(loss: PairLoss, has_reference: bool, **defaults: float) -> Entry:
    return _preference("pairs", lambda *_: partial(on_pairs, loss, has_reference), has_reference, **defaults)


def _kto(config: TrainConfig, data: PreparedData, given: Given) -> MakeWork:
    data.notices.extend(check_labels(config, data))
    return kto


# For each kind of row, the first entry is what --objective auto chooses.
OBJECTIVES: dict[str, Entry] = {
    "sft": Entry("replies", _plain(supervised)),
    "dpo": _pairs(dpo, has_reference=True),
    "ipo": _pairs(ipo, has_reference=True),
    "simpo": _pairs(simpo, has_reference=False, beta=2.0, simpo_gamma=0.5),
    "orpo": _pairs(orpo, has_reference=False, sft_weight=1.0),
    "kto": _preference("labelled", _kto, has_reference=True, bad_weight=1.0),
    "grpo": Entry(
        "prompts",
        grpo.bind,
        grpo.DEFAULTS,
        {"muon": 0.1, "adamw": 0.1},
        has_reference=True,
        shown=("reward", "completion_length", "cut_off"),
        watch=grpo.watch,
    ),
}


def asked_rows(config: ObjectiveOptions, given: Given) -> RowKind | None:
    """The kind of row that the options ask for. None leaves it to the data."""
    if config.objective == "auto":
        return "prompts" if config.reward else None
    return OBJECTIVES[config.objective].rows


def choose(config: TrainConfig, rows: RowKind, given: Given) -> tuple[TrainConfig, Entry]:
    """The objective for rows of this kind, and `config` with its name and its defaults."""
    name: str = config.objective
    if given.objective:
        name, entry = "auto", replace(OBJECTIVES["sft"], rows=rows, bind=_plain(given.objective))
    else:
        name = next(key for key, entry in OBJECTIVES.items() if entry.rows == rows) if name == "auto" else name
        entry = OBJECTIVES[name]
    for option in ObjectiveOptions.model_fields.keys() - {"objective", *entry.defaults}:
        if getattr(config, option) is not None:
            users = ", ".join(key for key, other in OBJECTIVES.items() if option in other.defaults)
            raise LoraFfnError(f"{flag(option)} is for --objective {users}, and this run uses another. Leave it out.")
    if config.dropout and name not in ("auto", "sft"):
        raise LoraFfnError(
            f"{name} trains without dropout, whose noise it would take for a change. Leave out --dropout."
        )
    if config.beta == 0 and entry.defaults["beta"]:
        raise LoraFfnError(f"--beta 0 would give {name} nothing to learn. Its default is {entry.defaults['beta']:g}.")
    defaults = {option: value for option, value in entry.defaults.items() if getattr(config, option) is None}
    return config.replace(objective=name, **defaults), entry
