"""Write a run's tokenizer and stop tokens in the form that other programs, and transformers 4, read."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from transformers import AutoTokenizer

from lora_ffn.model.files import local_folder
from lora_ffn.storage import write_json

# transformers 5 no longer saves these, but llama.cpp's converter and slow tokenizers read them.
_VOCABULARIES = (
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "vocab.json", "vocab.txt", "merges.txt"),
    *("tiktoken.model", "tokenizer.tiktoken", "qwen.tiktoken", "cl100k_base.tiktoken", "o200k_base.tiktoken"),
)
# These fix the special tokens and the chat format too, and programs that find one ignore the other files.
_MISTRAL = ("tekken.json", "tokenizer.model.v1", "tokenizer.model.v3", "tokenizer.model.v7", "tokenizer.model.v7m1")
INHERITED_FILES = (*_VOCABULARIES, *_MISTRAL)
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "additional_chat_templates"),
    *("special_tokens_map.json", "added_tokens.json", "generation_config.json", *INHERITED_FILES),
)


def write_tokenizer(folder: Path, tokenizer: Any, stop_ids: Sequence[int], base: str, revision: str | None) -> None:
    """The tokenizer, the files of its origin or of the `base` that still describe it, and generation_config.json."""
    tokenizer.save_pretrained(folder)
    if getattr(tokenizer, "is_fast", False):
        _make_portable(folder, tokenizer)
    origin = tokenizer.name_or_path
    for source in dict.fromkeys([local_folder(base, revision), local_folder(origin)]):
        if source:
            _inherit(folder, tokenizer, source)
    # The base's sampling settings stay behind: the run was scored without them, and some bases' are invalid.
    tokens = {"bos_token_id": tokenizer.bos_token_id, "pad_token_id": tokenizer.pad_token_id}
    write_json(folder / "generation_config.json", tokens | {"eos_token_id": list(stop_ids)})


def _make_portable(folder: Path, tokenizer: Any) -> None:
    backend = tokenizer.backend_tokenizer
    if backend.truncation or backend.padding:  # left there by the last call that asked for them
        plain = Tokenizer.from_str(backend.to_str())
        plain.no_truncation()
        plain.no_padding()
        plain.save(str(folder / "tokenizer.json"))

    config = json.loads((folder / "tokenizer_config.json").read_bytes())
    # Transformers 4 has other names for the list of special tokens and for the named ones.
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    if named := config.pop("model_specific_special_tokens", None):
        config["extra_special_tokens"] = named
    config["added_tokens_decoder"] = {
        number: token.__getstate__() for number, token in tokenizer.added_tokens_decoder.items()
    }
    if not tokenizer._auto_class:
        # A family's class may not exist in another version, or rebuild the tokenizer from its own defaults there.
        # This one takes tokenizer.json as it is, given the settings that the family's class would supply.
        config |= {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "add_prefix_space": getattr(backend.pre_tokenizer, "add_prefix_space", False),
            "model_input_names": tokenizer.model_input_names,
            "padding_side": tokenizer.padding_side,
        }
    write_json(folder / "tokenizer_config.json", config)


def _inherit(folder: Path, tokenizer: Any, source: Path) -> None:
    names = [name for name in INHERITED_FILES if (source / name).is_file() and not (folder / name).exists()]
    if not names:
        return
    try:
        # Code of the checkpoint's own runs only if the tokenizer in use already came from there.
        is_trusted = bool(tokenizer._auto_class) and source == local_folder(tokenizer.name_or_path)
        original = AutoTokenizer.from_pretrained(source, trust_remote_code=is_trusted)
    except Exception:  # tokenizers raises a bare one. Files that do not load describe nothing.
        return
    theirs, ours = original.get_vocab(), tokenizer.get_vocab()
    if theirs.items() <= ours.items() and original.vocab_size == tokenizer.vocab_size:
        unchanged = len(theirs) == len(ours) and original.chat_template == tokenizer.chat_template
        for name in names:
            if unchanged or name not in _MISTRAL:
                shutil.copyfile(source / name, folder / name)
