"""Checks against llama.cpp itself. docs/contributing.md says how to run them."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import gguf
import pytest
import torch

from lora_ffn import finetune
from lora_ffn.config.model import ModelOptions
from lora_ffn.data.read.demo import demo_rows
from lora_ffn.exports.checkpoint import base_file
from lora_ffn.exports.export import export
from lora_ffn.exports.gguf_adapter import ARCHITECTURES
from lora_ffn.exports.merge import merge
from lora_ffn.generation.generate import generate
from lora_ffn.loading.target import load
from tests.exports.test_export import updates
from tests.families import FAMILIES

SOURCE = os.environ.get("LLAMA_CPP_SOURCE")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not SOURCE, reason="set LLAMA_CPP_SOURCE to llama.cpp's source")]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_adapter_is_the_difference_between_the_converted_base_and_merge(family, make_run, tmp_path, monkeypatch):
    model = FAMILIES[family]()
    if model.config.model_type not in ARCHITECTURES:
        pytest.skip("refused by export")
    run, _ = make_run(model)
    written = updates(export(run, gguf=tmp_path / "adapter.gguf").gguf)
    merge(run, tmp_path / "merged")
    monkeypatch.syspath_prepend(SOURCE)
    import conversion

    def converted(folder):
        settings = conversion.ModelBase.load_hparams(folder, False)
        kind = conversion.get_model_class(conversion.get_model_architecture(settings, conversion.ModelType.TEXT))
        converter = kind(folder, gguf.LlamaFileType.ALL_F32, tmp_path / "unused.gguf", eager=True)
        assert converter.model_arch == ARCHITECTURES[model.config.model_type]
        tensors = ((name, tensor) for name, tensor in converter.get_tensors() if ".layers." in name or ".h." in name)
        return {
            new: value
            for name, tensor in tensors
            for new, value in converter.modify_tensors(
                tensor, name, next(int(p) for p in name.split(".") if p.isdigit())
            )
        }

    base, merged = converted(tmp_path / "base"), converted(tmp_path / "merged")
    changed = {name: merged[name] - base[name] for name in base if not torch.equal(merged[name], base[name])}
    torch.testing.assert_close(written, changed)


@pytest.mark.skipif(not shutil.which("llama-completion"), reason="needs llama.cpp's programs on PATH")
def test_llama_cpp_gives_the_tuned_answers(tmp_path):
    run = os.environ.get("LORA_FFN_DEMO_RUN") or finetune(output=tmp_path / "run", quiet=True).output
    export(run, gguf=tmp_path / "adapter.gguf")
    loaded = load(run, dtype="float32")
    base = base_file(ModelOptions(revision=loaded.record.base["revision"]), "config.json").parent
    convert = [sys.executable, Path(SOURCE, "convert_hf_to_gguf.py"), base, "--outtype", "f16"]
    subprocess.run([*convert, "--outfile", tmp_path / "base.gguf"], check=True)

    def answer(prompt, *flags):
        text = loaded.tokenizer.decode(loaded.chat.prompt_ids([{"role": "user", "content": prompt}]))
        command = ["llama-completion", "-m", tmp_path / "base.gguf", "-p", text, "-n", "60", "-c", "512", "-t", "1"]
        command += ["--temp", "0", "-no-cnv", "--no-display-prompt", "--no-escape", *flags]
        output = subprocess.run(command, check=True, capture_output=True, text=True, stdin=subprocess.DEVNULL).stdout
        return output.replace("[end of text]", "").strip()

    prompts = [row["prompt"] for row in demo_rows()[:5]]
    tuned = [reply.completion for reply in generate(loaded, prompts, max_new_tokens=60)]
    assert [answer(prompt, "--lora", tmp_path / "adapter.gguf") for prompt in prompts] == tuned
    assert answer(prompts[0]) != tuned[0]
