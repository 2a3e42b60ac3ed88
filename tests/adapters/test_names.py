import json
import shutil

import pytest
import torch
import transformers
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from lora_ffn import finetune, load, merge
from tests.families import HYBRID
from tests.tiny import SHAPE, tiny_tokenizer

IDS = torch.tensor([[5, 9, 33, 71, 12]])
DATA = [{"prompt": "cat", "completion": "mew"}]
OPTIONS = {
    "data": DATA,
    "max_steps": 2,
    "lr": 0.01,
    "eval_fraction": 0,
    "samples": 0,
    "quiet": True,
    "dtype": "float32",
}
QWEN = SHAPE | HYBRID["qwen3_5"].keywords
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": 32}
EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
}
# Its attention projections are named like the text part's.
LLAMA_VISION = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 64, "num_attention_heads": 2}
CONFIGS = {
    "qwen3_5": (QWEN, QWEN_VISION),
    "qwen3_5_moe": (QWEN | EXPERTS, QWEN_VISION),
    "llama4": (
        SHAPE | {"head_dim": 8, "intermediate_size_mlp": 48, "moe_layers": []},
        LLAMA_VISION | dict.fromkeys(["projector_input_dim", "projector_output_dim", "vision_output_dim"], 16),
    ),
}


def save_base(folder, family="qwen3_5"):
    text, vision = CONFIGS[family]
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, text_config=text, vision_config=vision)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def logits(model):
    with torch.no_grad():
        return model(input_ids=IDS).logits


@pytest.mark.parametrize("family", CONFIGS)
def test_the_adapter_fits_the_checkpoints_own_class(tmp_path, monkeypatch, caplog, family):
    base = save_base(tmp_path / "base", family)
    run = finetune(model=base, output=tmp_path / "run", strategy="all_linear", **OPTIONS).output
    trained = logits(load(run, dtype="float32").model)
    own = getattr(transformers, AutoConfig.from_pretrained(base).architectures[0])
    assert not torch.allclose(logits(own.from_pretrained(base)), trained, atol=1e-2)
    stock = PeftModel.from_pretrained(own.from_pretrained(base), run)
    assert sum("lora_" in key for key in stock.state_dict()) == len(load_file(run / "adapter_model.safetensors"))
    merged = own.from_pretrained(merge(run, tmp_path / "merged").output)
    monkeypatch.chdir(shutil.copytree(run, tmp_path, dirs_exist_ok=True))  # the card names the base without its path
    exec((run / "README.md").read_text().split("```python")[1].split("```")[0], card := {})
    for model in (stock, merged, card["model"]):
        torch.testing.assert_close(logits(model), trained, atol=1e-4, rtol=1e-4)
    assert card["model"].generation_config.eos_token_id == [2]
    assert "not those" not in caplog.text


@pytest.mark.parametrize("part", ["language_model.", ""])
def test_runs_with_either_kind_of_keys_load_merge_and_resume(tmp_path, part):
    base, options = save_base(tmp_path / "base"), OPTIONS | {"save_every": 1}
    run = finetune(model=base, output=tmp_path / "run", **options).output
    trained = logits(load(run, dtype="float32").model)
    path = run / "adapter_model.safetensors"
    save_file({key.replace("language_model.", part): value for key, value in load_file(path).items()}, path)
    merged = AutoModelForCausalLM.from_pretrained(merge(run, tmp_path / "merged").output)
    for model in (load(run, dtype="float32").model, merged):
        torch.testing.assert_close(logits(model), trained, atol=1e-4, rtol=1e-4)

    shutil.rmtree(run / "checkpoints/step-2")
    (run / "run.json").write_text(json.dumps(json.loads((run / "run.json").read_bytes()) | {"results": {}}))
    finetune(model=base, output=run, resume=True, **options)
    assert torch.equal(logits(load(run, dtype="float32").model), trained)


def test_token_rows_fit_the_checkpoints_own_class_too(tmp_path):
    base = save_base(tmp_path / "base")
    run = finetune(model=base, output=tmp_path / "run", train_tokens="<|im_end|>", **OPTIONS).output
    trained, own = logits(load(run, dtype="float32").model), AutoModelForImageTextToText.from_pretrained
    for model in (PeftModel.from_pretrained(own(base), run), own(merge(run, tmp_path / "merged").output)):
        torch.testing.assert_close(logits(model), trained, atol=1e-4, rtol=1e-4)
