"""What a caller from Python may pass in place of names: a loaded model, its tokenizer, and rows."""

from dataclasses import dataclass, field
from os import PathLike
from os.path import expanduser
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from lora_ffn.config.base import Options
from lora_ffn.data.read.sources import is_paths
from lora_ffn.errors import LoraFfnError
from lora_ffn.model.load import check_one_device
from lora_ffn.process import tune_memory

_PATHS = ("target", "model", "output", "gguf", "predictions")


@dataclass(frozen=True)
class Given:
    """What a caller passed as objects rather than by name."""

    model: Any = None
    tokenizer: Any = None
    rows: Any = None
    eval_rows: Any = None
    objective: Any = None
    make_optimizer: Any = None
    """Each a function of the caller's own."""
    rewards: dict[str, Any] = field(default_factory=dict)
    """The caller's functions, by the names that stand for them in the `reward` option."""


def resolve_args[T: Options](
    kind: type[T],
    first: Any,
    options: dict[str, Any],
    model: Any = None,
    tokenizer: Any = None,
    data: Any = None,
    eval_data: Any = None,
) -> tuple[T, Given]:
    """Sort a public function's arguments into options and objects. `first` is its config, its target or a model."""
    tune_memory()
    trains, tables = "target" not in kind.model_fields, {"data": data, "eval_data": eval_data}
    options = {name: tables.pop(name) for name in list(tables) if is_paths(tables[name])} | options
    rewards: dict[str, Any] = {}
    if (reward := options.get("reward")) is not None:
        items = reward if isinstance(reward, list | tuple) else [reward]
        options["reward"] = [_named(item, rewards) if callable(item) else item for item in items]
    if isinstance(model, str | PathLike):
        options["model"], model = model, None
    if isinstance(first, str | PathLike):
        options["target"] = first
    elif first is not None and not isinstance(first, Options):
        model = first
    if trains and model is not None:
        model = _unwrapped(model, tokenizer)
        options["model"] = model.name_or_path
    if isinstance(first, kind):
        config = first.replace(**options)
    elif isinstance(first, Options):
        stated = first.model_dump(include=set(kind.model_fields), exclude_unset=True)
        config = kind(**stated | options).read_from(first.config_file)
    else:
        config = kind(**options)
    homes = {name: expanduser(path) for name in _PATHS if not trains and (path := getattr(config, name, None))}
    return config.replace(**homes), Given(
        model, tokenizer, tables.get("data"), tables.get("eval_data"), rewards=rewards
    )


def _named(function: Any, known: dict[str, Any]) -> str:
    """Adds it to `known` under a name that no --reward can mean, so that a record of it never runs anything."""
    inner = getattr(function, "func", function)  # of a partial
    name = f"<{getattr(inner, '__name__', type(inner).__name__).strip('<>')}>"
    name += str(len(known) + 1) * (name in known)
    known[name] = function
    return name


def _unwrapped(model: torch.nn.Module, tokenizer: PreTrainedTokenizerBase | None) -> PreTrainedModel:
    """torch.compile's wrapper would enter the saved weights' names, and stock PEFT would then find none of them."""
    bare: PreTrainedModel = getattr(model, "_orig_mod", model)
    if any("_orig_mod" in name for name, _ in bare.named_modules()):
        raise LoraFfnError("Parts of this model are wrapped by torch.compile. Pass it as it was before compiling.")
    if not bare.name_or_path and tokenizer is None:
        raise LoraFfnError("This model was not loaded from a checkpoint, so pass its tokenizer as `tokenizer=`.")
    check_one_device(bare)
    return bare
