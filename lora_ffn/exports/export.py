"""Write a run's adapter for other people and other programs."""

import json
import logging
import shutil
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from huggingface_hub.utils import HFValidationError, validate_repo_id

from lora_ffn.config.inference import ExportConfig
from lora_ffn.config.model import ModelOptions
from lora_ffn.errors import LoraFfnError
from lora_ffn.exports.llama_cpp import write_gguf
from lora_ffn.exports.merge import stored_first_values
from lora_ffn.loading.arguments import resolve_args
from lora_ffn.loading.target import check_base, find_run, names_base, run_tokenizer
from lora_ffn.model.files import weight_files
from lora_ffn.model.identity import check_weights
from lora_ffn.model.load import empty_model
from lora_ffn.model.tokenizer_files import write_tokenizer
from lora_ffn.runs.cards import CARD, model_card
from lora_ffn.runs.record import CURVE, RECORD, WEIGHTS, RunRecord
from lora_ffn.storage import check_empty, check_writable, new_folder, new_path, reading, real_path, write_json

# Settings that can name local files.
_PRIVATE = {"data", "eval_data", "system_file", "chat_template", "init_adapter", "output"}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Exported:
    gguf: Path | None
    output: Path | None


def export(run: str | Path | ExportConfig, **options: Any) -> Exported:
    """Write the adapter as a GGUF file (`gguf=`), as a folder for the hub (`output=`), or both."""
    config, _ = resolve_args(ExportConfig, run, options)
    gguf, output = (Path(name) if name else None for name in (config.gguf, config.output))
    if not gguf and not output:
        raise LoraFfnError("Pass --gguf FILE for llama.cpp, or --output FOLDER for the hub. For Ollama, use merge.")
    if gguf and gguf.exists():
        raise LoraFfnError(f"{gguf} exists. Give --gguf a new file name.")
    if gguf and output and real_path(output).is_relative_to(real_path(gguf)):
        raise LoraFfnError(f"{gguf} cannot be both a file and a folder. Give --gguf another name.")
    for path in filter(None, (gguf, output)):
        check_writable(path)
    record, base = find_run(config.target, config)
    if output:
        check_empty(output)
        _check_hub_name(base.model)
    if gguf:
        check_base(base, config.target)
    if paths := weight_files(base.model, base.revision):  # exporting needs no weights, so none are downloaded
        files = base.replace(model=paths[0].parent, revision=None)
        stored = stored_first_values(config.target, files)
        check_weights(config.target, record, empty_model(files), files, names_base(config), stored)

    place = gguf
    with ExitStack() as drafts:  # neither appears until both are written
        if output:
            folder = drafts.enter_context(new_folder(output, last="adapter_config.json"))
            _write_folder(config.target, record, base, folder)
            if gguf and real_path(gguf).is_relative_to(real_path(output)):
                place = folder / real_path(gguf).relative_to(real_path(output))
        if place:
            write_gguf(config.target, base, drafts.enter_context(new_path(place)))
    if output and record.format.get("system"):
        log.warning("%s holds the run's system prompt. Read it before you publish the folder.", output / RECORD)
    return Exported(gguf, output)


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


def _write_folder(run: str, record: RunRecord, base: ModelOptions, folder: Path) -> None:
    settings = record.settings | {name: "(not exported)" for name in _PRIVATE if record.settings.get(name)}
    public = replace(
        record,
        settings=settings | {"model": base.model, "revision": base.revision},
        base=record.base | {"name": base.model, "revision": base.revision},
        inputs=[],
        reference=record.reference and record.reference | {"path": "(not exported)"},
    )
    write_tokenizer(folder, run_tokenizer(run, base), record.stop_ids, base.model, base.revision)
    for name in (WEIGHTS, CURVE):
        if Path(run, name).is_file():
            shutil.copyfile(Path(run, name), folder / name)
    adapter = json.loads(Path(run, "adapter_config.json").read_bytes())
    adapter |= {"base_model_name_or_path": base.model, "revision": base.revision}
    write_json(folder / "adapter_config.json", adapter)
    public.write(folder)
    with reading(Path(run, RECORD)):
        card = model_card(public)
    (folder / CARD).write_text(card, encoding="utf-8")
