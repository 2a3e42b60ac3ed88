"""What is given to llama.cpp's programs, with stand-ins for them. test_llama_cpp.py runs the real ones."""

import json
import shutil
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lora_ffn import LoraFfnError, export
from lora_ffn.cli import main
from lora_ffn.config.data import FormatOptions
from lora_ffn.data.chat.format import ChatFormat
from lora_ffn.exports import gguf_model
from lora_ffn.exports.gguf_model import standalone_template
from lora_ffn.exports.modelfile import modelfile
from tests.data.templates import tokenizer_for
from tests.tiny import tiny_tokenizer

HELLO = [{"role": "user", "content": "Hello"}]
CONVERTER = """import json, pathlib, sys
folder = pathlib.Path(sys.argv[1])
seen = {"flags": sys.argv[4:], "files": [p.name for p in folder.iterdir()]}
pathlib.Path(sys.argv[3]).write_text(json.dumps(seen | {"template": (folder / "chat_template.jinja").read_text()}))
"""
QUANTIZER = """import json, sys
json.dump(json.load(open(sys.argv[1])) | {"type": sys.argv[3]}, open(sys.argv[2], "w"))
"""


@pytest.fixture
def source(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("llama.cpp")
    (folder / "convert_hf_to_gguf.py").write_text(CONVERTER)
    (quantizer := folder / "build/bin/llama-quantize").parent.mkdir(parents=True)
    quantizer.write_text(f"#!{sys.executable}\n{QUANTIZER}")
    quantizer.chmod(0o755)
    monkeypatch.setenv("LLAMA_CPP_SOURCE", str(folder))
    monkeypatch.setenv("PATH", str(folder))
    return folder


def test_one_command_leaves_the_file_and_its_modelfile(run, source, tmp_path, capsys):
    main(["export", str(run), "--gguf", str(tmp_path / "my model.gguf"), "--quantize", "q4_k_m"])
    assert "llama-server -m" in capsys.readouterr().out
    assert sorted(path.name for path in tmp_path.iterdir()) == ["my model.Modelfile", "my model.gguf"]
    seen = json.loads((tmp_path / "my model.gguf").read_bytes())
    assert (seen["type"], seen["flags"][:2]) == ("Q4_K_M", ["--outtype", "f32"])
    assert "model.safetensors" in seen["files"] and "Be brief." in seen["template"]
    lines = (tmp_path / "my model.Modelfile").read_text().splitlines()
    assert lines[0] == 'FROM "./my model.gguf"' and 'PARAMETER stop "<|im_end|>"' in lines and "Be brief." in lines[-1]
    (tmp_path / "my model.gguf").unlink()
    with pytest.raises(LoraFfnError, match="Modelfile exists"):
        export(run, gguf=tmp_path / "my model.gguf", quantize="q8_0")


def test_all_that_is_missing_is_named_before_the_run_is_read(run, source, tmp_path):
    shutil.rmtree(source / "build")
    export(run, gguf=tmp_path / "a.gguf", quantize="q8_0")
    with pytest.raises(LoraFfnError, match=r"(?s)git clone.*conda-forge"):
        export(tmp_path / "no run", gguf=tmp_path / "b.gguf", quantize="q4_k_m", llama_cpp=tmp_path)


def test_a_model_that_the_converter_refuses_is_not_merged_first(run, source, tmp_path, monkeypatch):
    (source / "convert_hf_to_gguf.py").write_text("raise NotImplementedError('Model X is not supported')")
    monkeypatch.setattr(gguf_model, "write_weights", None)
    with pytest.raises(LoraFfnError, match="Model X is not supported"):
        export(run, gguf=tmp_path / "a.gguf", quantize="q8_0")
    assert not list(tmp_path.iterdir())


def test_a_quantiser_that_fails_leaves_nothing(run, source, tmp_path):
    with (source / "build/bin/llama-quantize").open("a") as file:
        file.write("sys.exit('no space')")
    with pytest.raises(LoraFfnError, match="no space"):
        export(run, gguf=tmp_path / "a.gguf", quantize="q4_0")
    assert not list(tmp_path.iterdir())


@given(st.lists(st.sampled_from(['"""', "'", "\n", "\\", "{{ 1 }}", "%}", "é😀", "FROM x"]), min_size=1).map("".join))
def test_a_system_prompt_stays_text_in_both_templates(system):
    chat = ChatFormat(tokenizer := tiny_tokenizer(), FormatOptions(system=system))
    own = [{"role": "system", "content": "Mine."}, *HELLO]
    for messages in (HELLO, own):
        ids = tokenizer.apply_chat_template(
            messages, chat_template=standalone_template(chat), add_generation_prompt=True
        )["input_ids"]
        assert ids == chat.prompt_ids(messages)
    *commands, template = modelfile("a.gguf", chat).splitlines()
    assert len(commands) == 4 and template.count('"""') == 2 and template.isascii()


def test_template_arguments_are_written_in():
    chat = ChatFormat(tokenizer_for("qwen3"), FormatOptions(chat_template_kwargs={"enable_thinking": False}))
    prompt = chat.tokenizer.apply_chat_template(
        HELLO, chat_template=standalone_template(chat), add_generation_prompt=True, tokenize=False, enable_thinking=True
    )
    assert prompt.endswith("<think>\n\n</think>\n\n")


def test_a_template_that_go_cannot_follow_is_left_out_with_a_warning(caplog):
    counted = "{{ messages | length }}" + tiny_tokenizer().chat_template
    assert "TEMPLATE" not in modelfile("a.gguf", ChatFormat(tiny_tokenizer(), FormatOptions(chat_template=counted)))
    assert "yourself" in caplog.text
