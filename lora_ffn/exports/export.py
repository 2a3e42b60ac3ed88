"""Write a run's adapter for other people and other programs."""

import json
import logging
import shutil
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData
from huggingface_hub.utils import HFValidationError, validate_repo_id

from lora_ffn.config.data import FormatOptions
from lora_ffn.config.inference import BaseOptions, ExportConfig
from lora_ffn.config.model import ModelOptions
from lora_ffn.data.chat.format import ChatFormat
from lora_ffn.errors import LoraFfnError
from lora_ffn.exports.gguf_adapter import write_adapter
from lora_ffn.exports.gguf_model import write_model
from lora_ffn.exports.llama_cpp import find_llama_cpp
from lora_ffn.exports.merge import stored_first_values
from lora_ffn.exports.modelfile import modelfile
from lora_ffn.generation.decode import Progress, unreported
from lora_ffn.loading.arguments import resolve_args
from lora_ffn.loading.target import adapter_tokenizer, check_base, find_adapter, names_base, stop_ids
from lora_ffn.model.files import weight_files
from lora_ffn.model.identity import check_weights
from lora_ffn.model.load import empty_model
from lora_ffn.model.tokenizer_files import write_tokenizer
from lora_ffn.runs.cards import CARD, model_card
from lora_ffn.runs.integrity import read_adapter_files, weights_file
from lora_ffn.runs.record import CURVE, RECORD, WEIGHTS, RunRecord
from lora_ffn.storage import check_empty, check_writable, new_folder, new_path, reading, real_path, write_json

# Settings that can name local files.
_PRIVATE = {"data", "eval_data", "system_file", "chat_template", "init_adapter", "output"}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Exported:
    gguf: Path | None
    output: Path | None
    modelfile: Path | None = None
    """For Ollama, beside a GGUF file that holds the whole model."""


def export(run: str | Path | ExportConfig, *, progress: Progress = unreported, **options: Any) -> Exported:
    """Write a run or a PEFT adapter as a GGUF file (`gguf=`), as a folder for the hub (`output=`), or both.

    The file holds the adapter alone, or with `quantize=` the whole model. `options` are the fields of `ExportConfig`.
    """
    config, _ = resolve_args(ExportConfig, run, options)
    gguf, output = (Path(name) if name else None for name in (config.gguf, config.output))
    if not gguf and (config.quantize or not output):
        raise LoraFfnError(
            "Pass --gguf FILE --quantize TYPE for llama.cpp and Ollama, --gguf FILE for the adapter alone, "
            "or --output FOLDER for the hub."
        )
    ollama = _modelfile_beside(gguf) if gguf and config.quantize else None
    for path in filter(None, (gguf, ollama)):
        if path.exists():
            raise LoraFfnError(f"{path} exists. Give --gguf a new file name.")
    if gguf and output and real_path(output).is_relative_to(real_path(gguf)):
        raise LoraFfnError(f"{gguf} cannot be both a file and a folder. Give --gguf another name.")
    for path in filter(None, (gguf, output)):
        check_writable(path)
    programs = find_llama_cpp(config.llama_cpp, config.quantize) if config.quantize else None
    record, base = find_adapter(config.target, BaseOptions.part_of(config))  # its `quantize` is not the base's
    if output:
        check_empty(output)
        _check_hub_name(base.model)
    if gguf:
        check_base(base, config.target)
    # An adapter needs no weights, so none are downloaded. Merging checks them itself.
    if record and not programs and (paths := weight_files(base.model, base.revision)):
        files = base.replace(model=paths[0].parent, revision=None)
        stored = stored_first_values(config.target, files)
        check_weights(config.target, record, empty_model(files), files, names_base(config), stored)

    with ExitStack() as drafts:  # none appears until all are written
        if output:
            folder = drafts.enter_context(new_folder(output, last="adapter_config.json"))
            _write_folder(config.target, record, base, folder)

        def draft(path: Path) -> Path:
            if output and real_path(path).is_relative_to(real_path(output)):
                path = folder / real_path(path).relative_to(real_path(output))
            return drafts.enter_context(new_path(path))

        if gguf and ollama and programs:
            chat = ChatFormat(adapter_tokenizer(config.target, base), FormatOptions(**record.format if record else {}))
            draft(ollama).write_text(modelfile(gguf.name, chat), encoding="utf-8")
            write_model(config, record, base, chat, programs, draft(gguf), progress)
        elif gguf:
            write_adapter(config.target, base, draft(gguf))
    if output and record and record.format.get("system"):
        log.warning("%s holds the run's system prompt. Read it before you publish the folder.", output / RECORD)
    return Exported(gguf, output, ollama)


def _modelfile_beside(gguf: Path) -> Path:
    if gguf.suffix.lower() != ".gguf" or not gguf.name.isprintable() or '"' in gguf.name:
        raise LoraFfnError("Give --gguf a name that ends in .gguf, with no quotes or control characters.")
    return gguf.with_suffix(".Modelfile")


def _check_hub_name(name: str) -> None:
    try:
        validate_repo_id(name)
        if not Path(name).exists():
            return
    except HFValidationError:
        pass
    raise LoraFfnError(
        f"The base is the local folder {name}, which nobody else can load. Pass its name on the hub as --model."
    )


def _write_folder(run: str, record: RunRecord | None, base: ModelOptions, folder: Path) -> None:
    tokenizer = adapter_tokenizer(run, base)
    write_tokenizer(folder, tokenizer, stop_ids(record, tokenizer), base.model, base.revision)
    for name in (WEIGHTS, CURVE):
        if Path(run, name).is_file():
            shutil.copyfile(Path(run, name), folder / name)
    if not (folder / WEIGHTS).exists():
        weights = {key: value.contiguous().clone() for key, value in read_adapter_files(run)[1].items()}
        (folder / WEIGHTS).write_bytes(weights_file(weights))
    adapter = json.loads(Path(run, "adapter_config.json").read_bytes())
    adapter |= {"base_model_name_or_path": base.model, "revision": base.revision}
    write_json(folder / "adapter_config.json", adapter)
    if record:
        _write_record(run, record, base, folder)
    else:  # its own card may name local paths
        about = ModelCardData(base_model=base.model, library_name="peft", tags=["lora"])
        (folder / CARD).write_text(f"---\n{about.to_yaml()}\n---\n\nA LoRA adapter for {base.model}.\n", "utf-8")


def _write_record(run: str, record: RunRecord, base: ModelOptions, folder: Path) -> None:
    settings = record.settings | {name: "(not exported)" for name in _PRIVATE if record.settings.get(name)}
    public = replace(
        record,
        settings=settings | {"model": base.model, "revision": base.revision},
        base=record.base | {"name": base.model, "revision": base.revision},
        inputs=[],
        reference=record.reference and record.reference | {"path": "(not exported)"},
    )
    public.write(folder)
    with reading(Path(run, RECORD)):
        card = model_card(public)
    (folder / CARD).write_text(card, encoding="utf-8")
