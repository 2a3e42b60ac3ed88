"""An adapter and its base as one GGUF file, which needs nothing beside it."""

import json
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from gguf import GGUFReader, Keys

from lora_ffn.config.inference import ExportConfig
from lora_ffn.config.model import ModelOptions
from lora_ffn.data.chat.format import ChatFormat
from lora_ffn.exports.llama_cpp import CONVERTER_TYPES, LlamaCpp
from lora_ffn.exports.merge import write_settings, write_weights
from lora_ffn.generation.decode import Progress
from lora_ffn.loading.target import names_base
from lora_ffn.runs.record import RunRecord
from lora_ffn.storage import write_json

_TYPES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}


def write_model(
    config: ExportConfig,
    record: RunRecord | None,
    base: ModelOptions,
    chat: ChatFormat,
    programs: LlamaCpp,
    path: Path,
    progress: Progress,
) -> None:
    """The drafts lie beside `path`, because the system's temporary folder is often too small for a model."""
    assert config.quantize
    with TemporaryDirectory(dir=path.parent) as scratch:
        folder, converted = Path(scratch, "merged").absolute(), Path(scratch, "converted.gguf").absolute()
        folder.mkdir()
        progress("checking that llama.cpp knows the model")
        write_settings(config.target, record, base, folder)
        _write_format(folder, chat)
        programs.convert(folder, converted.with_stem("vocabulary"), "--vocab-only")
        progress("merging")
        dtype = write_weights(config.target, record, base, folder, names_base(config)).dtype
        progress("converting")
        kind = config.quantize if config.quantize in CONVERTER_TYPES else _TYPES[dtype]
        programs.convert(folder, converted, "--outtype", kind, f"--model-name={path.stem}")
        shutil.rmtree(folder)
        if chat.encoder.start_ids and not _opens_with_bos(chat):
            _add_no_bos(converted)
        if kind == config.quantize:
            converted.rename(path)
        else:
            progress("quantising")
            programs.quantize(converted, path.absolute(), config.quantize)


def _write_format(folder: Path, chat: ChatFormat) -> None:
    """llama.cpp reads no generation_config.json for its stop token, so the end of a turn becomes EOS."""
    settings = json.loads((folder / "tokenizer_config.json").read_bytes())
    settings["eos_token"] = chat.template.ending.stop
    if not chat.encoder.start_ids:  # unless told, it adds one for every SentencePiece vocabulary
        settings["add_bos_token"] = False
    write_json(folder / "tokenizer_config.json", settings)
    shutil.rmtree(folder / "additional_chat_templates", ignore_errors=True)
    (folder / "chat_template.jinja").write_text(standalone_template(chat), encoding="utf-8")


def _opens_with_bos(chat: ChatFormat) -> bool:
    return chat.prompt_ids([{"role": "user", "content": "?"}])[:1] == chat.encoder.start_ids[:1]


def _add_no_bos(path: Path) -> None:
    """For a borrowed template. The converter follows the tokenizer, which it recognises only if that is unchanged."""
    if field := GGUFReader(path, "r+").get_field(Keys.Tokenizer.ADD_BOS):
        field.parts[field.data[0]][0] = False


def standalone_template(chat: ChatFormat) -> str:
    """The chat template, with the run's system prompt and template arguments written into it."""
    variables = dict(chat.options.chat_template_kwargs or {})
    if chat.tokenizer.eos_token not in (None, chat.template.ending.stop):
        variables = {"eos_token": chat.tokenizer.eos_token} | variables
    lines = [f"{{% set {name} = {_jinja(value)} %}}" for name, value in variables.items() if name.isidentifier()]
    if chat.options.system:
        system = _jinja([{"role": "system", "content": chat.options.system}])
        lacks_one = "messages[0]['role'] != 'system'"
        lines.append(f"{{% if {lacks_one} %}}{{% set messages = {system} + messages %}}{{% endif %}}")
    # The last keeps the line feed that a template may begin with, which would be trimmed after a block.
    return "".join([*lines, "{{ '' }}" * bool(lines), chat.template.source()])


def _jinja(value: Any) -> str:
    """JSON is Jinja but for null. A space parts closing braces, which some lexers take for the end of a tag."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_jinja(key)}: {_jinja(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list):
        return f"[{', '.join(map(_jinja, value))}]"
    return "none" if value is None else json.dumps(value, ensure_ascii=False)
