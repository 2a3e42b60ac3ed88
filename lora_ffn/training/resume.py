"""What must stay the same when a run is resumed."""

from pathlib import Path
from typing import Any

from lora_ffn.config.base import flag
from lora_ffn.config.engine import EngineOptions
from lora_ffn.config.history import OLDEST, in_effect, with_old_defaults
from lora_ffn.config.objective import ObjectiveOptions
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
    choices = {
        name: then[name] for name in ("dtype", "revision", *EngineOptions.model_fields, *ObjectiveOptions.model_fields)
    }
    del choices["reward"]  # it is code, which only the user may name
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
    if record.reference and earlier.reference and record.reference["fingerprint"] != earlier.reference["fingerprint"]:
        changes.append("the weights in --init-adapter, which are the reference, have changed")
    if has_changed(earlier.base, record.base):
        changes.append("the base model's weights have changed")
    if changes:
        raise LoraFfnError(
            f"Cannot resume {folder}: {'; '.join(changes)}. Repeat the settings in its run.json, or start a new run "
            "in another --output, where --init-adapter can carry on from this adapter."
        )


def _changed_settings(now: dict[str, Any], then: dict[str, Any], ignored: tuple[str, ...]) -> list[str]:
    return differences(by_flag(then), by_flag({name: value for name, value in now.items() if name not in ignored}))


def by_flag(options: dict[str, Any]) -> dict[str, Any]:
    return {flag(name): value for name, value in options.items()}


def differences(then: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """Between options `by_flag`. One that is newer than `then` had its oldest value."""
    then = now | by_flag(OLDEST) | then
    return [f"{key} was {then[key]!r} and is now {now[key]!r}" for key in now if now[key] != then[key]]
