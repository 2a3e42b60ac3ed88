"""The runs on offer, on one copy of their base."""

from dataclasses import dataclass
from os.path import abspath
from pathlib import Path
from typing import Any

from lora_ffn.config.serve import ServeConfig
from lora_ffn.data.chat.format import ChatFormat
from lora_ffn.data.values import repeated
from lora_ffn.errors import LoraFfnError
from lora_ffn.loading.adapters import load_adapter
from lora_ffn.loading.base import load_base_model
from lora_ffn.loading.target import Target, find_target
from lora_ffn.model.identity import check_weights
from lora_ffn.serving.calls import CallReader
from lora_ffn.storage import real_path


@dataclass(frozen=True, eq=False)
class Served:
    name: str
    adapter: str | None
    """Its name in the `PeftModel`. None for the base itself."""
    chat: ChatFormat
    calls: CallReader
    context: int | None


def open_models(config: ServeConfig) -> tuple[Any, dict[str, Served]]:
    """The base with every adapter on it, and how each name is answered."""
    folders = [config.target, *config.others]
    targets = [find_target(config.replace(target=folder)) for folder in folders]
    names = _names(config, [folder or str(config.model) for folder in folders])
    owner = _shared_base(names, targets)
    served = {}
    for number, (name, target) in enumerate(zip(names, targets, strict=True)):
        adapter = f"run_{number}" if target.adapter else None
        served[name] = Served(name, adapter, target.chat, CallReader(target.chat), target.context)
    model = load_base_model(owner.base)
    for target in targets:
        if target.adapter and target.record:
            check_weights(target.adapter, target.record, model, owner.base, target.base_named)
    for target, own in zip(targets, served.values(), strict=True):
        if target.adapter and own.adapter:
            model = load_adapter(model, target.adapter, own.adapter, shared=len(targets) > 1)
    return model, served


def _names(config: ServeConfig, folders: list[str]) -> list[str]:
    names = config.names or [
        Path(abspath(path)).name if (path := Path(f).expanduser()).is_dir() else f for f in folders
    ]
    if len(names) != len(folders):
        raise LoraFfnError(f"--names has {len(names)} values for {len(folders)} runs. Give one for each.")
    if twice := repeated(names):
        raise LoraFfnError(f'Two runs would be called "{twice[0]}". Give each its own name with --names.')
    return names


def _shared_base(names: list[str], targets: list[Target]) -> Target:
    """The target whose base serves all. One that names no revision takes the others'."""

    def source(target: Target) -> str:
        name = target.base.model
        return str(real_path(name)) if Path(name).expanduser().is_dir() else name

    first, owner = max(zip(names, targets, strict=True), key=lambda pair: bool(pair[1].base.revision))
    for name, target in zip(names, targets, strict=True):
        if source(target) != source(owner) or target.base.revision not in (None, owner.base.revision):
            raise LoraFfnError(
                f"{first} and {name} have different bases or revisions ({owner.base.model} and {target.base.model}), "
                "and a server holds one. Start a server for each, on its own --port."
            )
        if target.adapter and target.base.quantize != owner.base.quantize:
            raise LoraFfnError(
                f"{first} and {name} were trained on a base that was quantised differently. "
                "Choose for both with --quantize, or start a server for each."
            )
    return owner
