"""What must stay the same when a run is resumed."""

from pathlib import Path
from typing import Any

from lora_ffn.config.base import flag
from lora_ffn.config.engine import EngineOptions
from lora_ffn.config.history import OLDEST, in_effect, with_old_defaults
from lora_ffn.config.train import RunOptions, TrainConfig
from lora_ffn.errors import LoraFfnError
from lora_ffn.model.identity import has_changed
from lora_ffn.runs.record import RunRecord

# Files are compared by the tokens that they give, so they may move.
FILES = ("data", "eval_data", "system_file", "chat_template")
MAY_CHANGE = (*RunOptions.model_fields, *EngineOptions.model_fields, "trust_remote_code")


def inherit(config: TrainConfig, earlier: RunRecord) -> TrainConfig:
    """`config`, with what it leaves to the machine, the hub, the calendar or the release as in the earlier run."""
    then = in_effect(type(config), earlier.settings)
    choices = {name: then[name] for name in ("dtype", "revision", *EngineOptions.model_fields)}
    choices["template_date"] = earlier.format["template_date"]
    open_choices = {name: value for name, value in choices.items() if getattr(config, name) in ("auto", None)}
    return with_old_defaults(config.replace(**open_choices), earlier.settings)


def same_command(config: TrainConfig, earlier: RunRecord) -> bool:
    return not _changed_settings(inherit(config, earlier).model_dump(), earlier.settings, MAY_CHANGE)


def check_same_run(folder: Path, record: RunRecord, earlier: RunRecord) -> None:
    respelt = ["model"] if record.base["name"] == earlier.base["name"] else []  # another path to the same folder
    changes = _changed_settings(record.settings, earlier.settings, (*MAY_CHANGE, *FILES, *respelt))
    if record.data_fingerprint != earlier.data_fingerprint:
        changes.append("the data has changed (its rows, their tokens or the held-out split)")
    elif not changes and record.schedule != earlier.schedule:
        changes.append(f"the schedule was {earlier.schedule} and is now {record.schedule}")
    if has_changed(earlier.base, record.base):
        changes.append("the base model's weights have changed")
    if changes:
        raise LoraFfnError(
            f"Cannot resume {folder}: {'; '.join(changes)}. Repeat the settings in its run.json, or start a new run "
            "in another --output, where --init-adapter can carry on from this adapter."
        )


def _changed_settings(now: dict[str, Any], then: dict[str, Any], ignored: tuple[str, ...]) -> list[str]:
    then = now | OLDEST | then
    return [
        f"{flag(name)} was {then[name]!r} and is now {value!r}"
        for name, value in now.items()
        if name not in ignored and value != then[name]
    ]
