import json
import shutil

import pytest
from tokenizers import Tokenizer, models
from transformers import AutoTokenizer, GenerationConfig, PreTrainedTokenizerFast

from lora_ffn import export, finetune, merge
from lora_ffn.model.tokenizer_files import write_tokenizer
from tests.tiny import CHATML, tiny_tokenizer

OWN_FILES = ("tokenizer.model", "merges.txt", "tekken.json")


@pytest.fixture
def base(tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder, tmp_path / "base")
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"eos_token": "<|pad|>", "extra_special_tokens": ["<|im_start|>", "<|im_end|>"]})
    tokenizer.save_pretrained(folder)
    for name in OWN_FILES:
        (folder / name).write_text(name)
    return folder


def test_every_folder_has_the_stop_ids_the_bases_files_and_a_config_that_transformers_4_reads(base, tmp_path):
    options = {"max_steps": 1, "save_every": 1, "eval_fraction": 0, "samples": 0, "quiet": True}
    run = finetune(model=base, data=[{"prompt": "cat", "completion": "mew"}], output=tmp_path / "run", **options).output
    merged, exported = merge(run, tmp_path / "merged").output, export(run, output=tmp_path / "hub", model="a/b").output
    for folder in (run, run / "checkpoints/step-1", merged, exported):
        assert GenerationConfig.from_pretrained(folder).eos_token_id == [2, 0]
        assert all((folder / name).read_text() == name for name in OWN_FILES)
        config = json.loads((folder / "tokenizer_config.json").read_bytes())
        assert config["tokenizer_class"] == "PreTrainedTokenizerFast"
        assert isinstance(config.get("extra_special_tokens", {}), dict)
        assert config["additional_special_tokens"] == ["<|im_start|>", "<|im_end|>"]
        tokenizer = AutoTokenizer.from_pretrained(folder)
        assert tokenizer.chat_template == CHATML
        assert tokenizer("é <|im_end|>") == tiny_tokenizer()("é <|im_end|>")


def test_files_that_describe_another_tokenizer_stay_behind(base, tmp_path):
    retemplated = AutoTokenizer.from_pretrained(base)
    retemplated.chat_template = "{{ messages }}"
    other = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE({"a": 0, "b": 1}, [])))
    for name, tokenizer, kept in [("retemplated", retemplated, OWN_FILES[:2]), ("other", other, ())]:
        write_tokenizer(tmp_path / name, tokenizer, [0], str(base), None)
        assert tuple(file for file in OWN_FILES if (tmp_path / name / file).exists()) == kept
