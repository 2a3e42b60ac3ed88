import json

import gguf
import pytest
import torch
from peft import AutoPeftModelForCausalLM, PeftModel
from transformers import AutoTokenizer

from lora_ffn import LoraFfnError
from lora_ffn.cli import main
from lora_ffn.exports.export import export
from lora_ffn.exports.gguf_adapter import ARCHITECTURES
from lora_ffn.generation.generate import generate
from tests.families import FAMILIES
from tests.tiny import tiny_model


def updates(path):
    """ΔW of each tensor, as llama.cpp computes it."""
    reader = gguf.GGUFReader(path)
    assert (reader.fields["general.type"].contents(), reader.fields["adapter.type"].contents()) == ("adapter", "lora")
    tensors = {tensor.name: torch.tensor(tensor.data) for tensor in reader.tensors}
    alpha = reader.fields["adapter.lora.alpha"].contents()
    pairs = {name[:-7]: (a, tensors[name[:-1] + "b"]) for name, a in tensors.items() if name.endswith(".lora_a")}
    return {name: b @ a * alpha / len(a) for name, (a, b) in pairs.items()}


@pytest.mark.parametrize("rslora", [False, True])
def test_gguf_holds_the_update_in_llama_cpps_names_and_row_order(rslora, make_run, tmp_path):
    run, tuned = make_run(tiny_model(), rslora=rslora)
    written = updates(export(run, gguf=tmp_path / "a.gguf").gguf)
    layer = tuned.get_base_model().model.layers[1]
    head = [0, 4, 1, 5, 2, 6, 3, 7]
    for name, module, order in [
        ("ffn_gate", layer.mlp.gate_proj, slice(None)),
        ("ffn_up", layer.mlp.up_proj, slice(None)),
        ("ffn_down", layer.mlp.down_proj, slice(None)),
        ("attn_v", layer.self_attn.v_proj, slice(None)),
        ("attn_q", layer.self_attn.q_proj, [8 * h + row for h in range(4) for row in head]),
        ("attn_k", layer.self_attn.k_proj, [8 * h + row for h in range(2) for row in head]),
    ]:
        torch.testing.assert_close(written[f"blk.1.{name}.weight"], module.get_delta_weight("default")[order])


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_is_written_whole_or_refused(family, make_run, tmp_path):
    run, tuned = make_run(FAMILIES[family]())
    if tuned.config.model_type in ARCHITECTURES:
        export(run, gguf=tmp_path / "a.gguf")
        assert len(updates(tmp_path / "a.gguf")) == sum("lora_B" in name for name, _ in tuned.named_parameters())
    else:
        with pytest.raises(LoraFfnError, match="--quantize"):
            export(run, gguf=tmp_path / "a.gguf")


def test_dora_is_refused_and_leaves_no_file(make_run, tmp_path):
    run, _ = make_run(tiny_model(), dora=True)
    with pytest.raises(LoraFfnError, match=r"DoRA.*--quantize"):
        export(run, gguf=tmp_path / "a.gguf")
    assert not (tmp_path / "a.gguf").exists()


def test_the_hub_folder_works_and_names_no_local_path(run, tiny_folder, tmp_path, tmp_path_factory, capsys):
    main(["export", str(run), "--output", str(tmp_path), "--model", "someone/tiny", "--revision", "abc123"])
    assert "system prompt" in capsys.readouterr().err
    for file in tmp_path.iterdir():
        assert tmp_path_factory.getbasetemp().name.encode() not in file.read_bytes(), file.name
    config = json.loads((tmp_path / "adapter_config.json").read_bytes())
    assert (config["base_model_name_or_path"], config["revision"]) == ("someone/tiny", "abc123")
    assert "base_model: someone/tiny" in (tmp_path / "README.md").read_text(encoding="utf-8")
    ours, theirs = (PeftModel.from_pretrained(tiny_model(), folder) for folder in (run, tmp_path))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    assert generate(tmp_path, "cat 1", model=tiny_folder)[0].completion == "mew"


def test_a_local_base_needs_its_hub_name(run, tmp_path):
    with pytest.raises(LoraFfnError, match="name on the hub as --model"):
        export(run, output=tmp_path)


def test_nothing_is_exported_onto_existing_files(run, tiny_folder):
    for options in ({"output": run}, {"output": tiny_folder}, {"gguf": run / "adapter_model.safetensors"}):
        with pytest.raises(LoraFfnError, match="exists"):
            export(run, **options)


def test_a_run_folder_serves_with_peft_alone(run):
    model, tokenizer = AutoPeftModelForCausalLM.from_pretrained(run), AutoTokenizer.from_pretrained(run)
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "DOG 3"}]
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    assert tokenizer.decode(model.generate(**inputs, max_new_tokens=20)[0]).endswith("assistant\nwoof<|im_end|>")
