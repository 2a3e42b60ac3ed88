"""From the name of a run or a model to a model that is ready to answer."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel, get_peft_model_state_dict
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from lora_ffn.adapters.attach import snapshot, switched
from lora_ffn.adapters.names import renamed
from lora_ffn.config.data import FormatOptions
from lora_ffn.config.inference import BaseOptions, TargetOptions
from lora_ffn.config.model import ModelOptions
from lora_ffn.data.chat.format import ChatFormat
from lora_ffn.data.chat.vocabulary import Vocabulary
from lora_ffn.errors import LoraFfnError
from lora_ffn.loading.adapters import load_adapter, resize_for
from lora_ffn.loading.arguments import resolve_args
from lora_ffn.loading.base import load_base_model
from lora_ffn.model.identity import check_weights
from lora_ffn.model.load import check_one_device, context_length, empty_model, load_config, load_tokenizer
from lora_ffn.model.tokens import has_vocabulary, vocabulary_of
from lora_ffn.runs.integrity import check_run_files, read_adapter_files
from lora_ffn.runs.record import RECORD, WEIGHTS, RunRecord, is_run, read_run
from lora_ffn.storage import parse_json, reading

FORMAT_FILE = "prompt_format.json"  # in a merged folder: the run's FormatOptions
_PREFERENCE_COLUMNS = ("chosen_column", "rejected_column", "label_column")
# Giving an option cancels these others of the run's.
_RIVALS = {
    "system_file": ("system",),
    "prompt_column": ("prompt_template", "text_column"),
    "prompt_template": ("prompt_column", "text_column"),
    "completion_column": ("text_column", *_PREFERENCE_COLUMNS),
    "text_column": ("prompt_column", "prompt_template", "completion_column", *_PREFERENCE_COLUMNS),
    "chosen_column": ("completion_column", "text_column", "label_column"),
    "rejected_column": ("completion_column", "text_column", "label_column"),
    "label_column": ("text_column", "chosen_column", "rejected_column"),
}


@dataclass(frozen=True)
class Target:
    """Everything that is known about a run or a model before its weights load."""

    base: ModelOptions
    adapter: str | None
    """The adapter's folder."""
    record: RunRecord | None
    tokenizer: PreTrainedTokenizerBase
    format: FormatOptions
    context: int | None
    """The model's context length."""
    base_named: bool
    """The caller chose the base, by name or as a loaded model."""
    vocabulary: Vocabulary

    @cached_property
    def chat(self) -> ChatFormat:
        return ChatFormat(self.tokenizer, self.format, self.vocabulary)


@dataclass(frozen=True)
class Loaded:
    model: Any
    """A `PeftModel` for a run, else the transformers model."""
    chat: ChatFormat
    record: RunRecord | None

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return self.chat.tokenizer

    def base(self) -> AbstractContextManager[None]:
        """Switches the adapter off for the length of a `with` block."""
        return switched(self.model, None)


def is_adapter(folder: str) -> bool:
    """A run, or any folder that PEFT saved."""
    return is_run(folder) or Path(folder, "adapter_config.json").is_file()


def find_adapter(folder: str, options: BaseOptions) -> tuple[RunRecord | None, ModelOptions]:
    """The record of the adapter's run, if it is one of ours, and where its base is."""
    if not is_adapter(folder):
        raise LoraFfnError(
            f"{folder} is not a run folder or a PEFT adapter: it has no {RECORD} and no adapter_config.json. "
            "Name the --output of a training run."
        )
    if not is_run(folder):
        saved = read_adapter_files(folder)[0]
        return None, _base(options, saved.base_model_name_or_path or "", saved.revision)
    record = read_run(folder)
    if not (record.results or Path(folder, WEIGHTS).is_file() or Path(folder, "adapter_config.json").is_file()):
        raise LoraFfnError(
            f"{folder} has no {WEIGHTS}, so its training has not finished. Continue it with --resume, or name one of "
            f"the folders in {Path(folder, 'checkpoints')}."
        )
    check_run_files(folder)
    return record, _base(options, record.base["name"], record.base["revision"])


def _base(options: BaseOptions, name: str, revision: str | None) -> ModelOptions:
    """The base that an adapter names, unless the options name another."""
    if options.model:
        name, revision = options.model, None
    return ModelOptions.part_of(options, model=name, revision=options.revision or revision)


def names_base(options: BaseOptions) -> bool:
    return bool(options.model or options.revision)


def check_base(base: ModelOptions, folder: str) -> None:
    try:
        load_config(base)
    except LoraFfnError as error:
        raise LoraFfnError(f"The base of {folder} does not load. If it has moved, pass --model. {error}") from None


def find_target(options: TargetOptions, model: Any = None, tokenizer: Any = None) -> Target:
    """With a loaded `model`, a run still supplies its tokenizer, its format and, to a bare model, its adapter."""
    name, record, adapter, remembered = options.target, None, None, {}
    if isinstance(model, Loaded):
        tokenizer, record, remembered = tokenizer or model.tokenizer, model.record, model.chat.options.model_dump()
        model = model.model
    if name and (is_run(name) or (model is None and is_adapter(name))):
        adapter, (record, base) = name, find_adapter(name, options)
        if record:
            remembered, tokenizer = record.format, None
            if "quantize" not in options.model_fields_set:
                base = base.replace(quantize=record.settings.get("quantize"))
        if model is None:
            check_base(base, name)
        tokenizer = tokenizer or adapter_tokenizer(name, base)
    elif model is not None:
        if name:
            raise LoraFfnError(f"{name} is not a run folder, and a loaded model was passed too. Pass one of them.")
        if tokenizer is None:
            raise LoraFfnError("A loaded model needs its tokenizer: pass tokenizer=.")
        base = ModelOptions()
    elif name and options.model:
        raise LoraFfnError(f"--model names the base of a run, and {name} is not a run folder. Pass one of them.")
    elif name := name or options.model:
        base = ModelOptions.part_of(options, model=name)
        if (path := Path(name, FORMAT_FILE)).is_file():
            with reading(path):
                FormatOptions(**(remembered := parse_json(path)))
    else:
        raise LoraFfnError("Name a run folder or a model, as in: lora-ffn eval runs/my-run")
    structure = empty_model(base) if model is None else model
    if adapter and model is None:
        resize_for(structure, *read_adapter_files(adapter))
    context = context_length(structure.config)
    named = model is not None or names_base(options)
    tokenizer = tokenizer or load_tokenizer(base)
    return Target(
        base, adapter, record, tokenizer, _format(remembered, options), context, named, vocabulary_of(structure)
    )


def adapter_tokenizer(folder: str, base: ModelOptions) -> PreTrainedTokenizerBase:
    """The tokenizer saved with an adapter, which holds the template that it was trained with, or the base's."""
    if not Path(folder, "tokenizer_config.json").is_file():
        return load_tokenizer(base)
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=base.trust_remote_code)
        if not has_vocabulary(tokenizer):
            raise ValueError("it has no vocabulary")
    except Exception as error:  # tokenizers raises a bare Exception
        raise LoraFfnError(
            f"Cannot load the tokenizer from {Path(folder, 'tokenizer.json')} and tokenizer_config.json. "
            f"If one is damaged or missing, restore it from a checkpoint. ({' '.join(str(error).split())})"
        ) from None
    return tokenizer


def stop_ids(record: RunRecord | None, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    return record.stop_ids if record else ChatFormat(tokenizer).stop_ids


def _format(remembered: dict[str, Any], options: TargetOptions) -> FormatOptions:
    given = options.model_dump(include=set(FormatOptions.model_fields), exclude_unset=True, exclude_none=True)
    replaced = {rival for name in given for rival in _RIVALS.get(name, ())}
    return FormatOptions(**{name: value for name, value in remembered.items() if name not in replaced} | given)


@contextmanager
def open_target(target: Target, model: Any = None) -> Iterator[Loaded]:
    """The target with its weights. A caller's `model` is left as it was found."""
    chat = target.chat
    model = model.model if isinstance(model, Loaded) else model
    own = model is None
    model = load_base_model(target.base) if own else model
    check_one_device(model)
    if target.adapter and target.record:
        check_weights(target.adapter, target.record, model, target.base if own else None, target.base_named)
    with ExitStack() as undo:
        if target.adapter and isinstance(model, PeftModel):
            _check_holds(model, target.adapter)
        elif target.adapter:
            if not own:
                undo.callback(snapshot(model))
            model = load_adapter(model, target.adapter, shared=not own)
        yield Loaded(model, chat, target.record)


def _check_holds(model: PeftModel, folder: str) -> None:
    held = get_peft_model_state_dict(model, adapter_name=model.active_adapter, save_embedding_layers=False)
    saved = renamed(read_adapter_files(folder)[1], model)
    if held.keys() != saved.keys() or not all(torch.equal(held[key], saved[key].to(held[key])) for key in held):
        raise LoraFfnError(
            f"The loaded model holds another adapter than {folder}. Pass the run with its bare base, "
            "or the loaded model without a run."
        )


def load(target: str | Path | TargetOptions, **options: Any) -> Loaded:
    """A run's base with its adapter, or a bare model, with the tokenizer and the prompt format.

    `options` are the fields of `TargetOptions`. Pass the result to `evaluate` or `generate` as `model=`.
    """
    config, _ = resolve_args(TargetOptions, target, options)
    with open_target(find_target(config)) as loaded:
        return loaded
