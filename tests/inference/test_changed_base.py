import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from lora_ffn import LoraFfnError, finetune, load, merge
from tests.tiny import tiny_model, tiny_tokenizer

DATA = [{"prompt": "cat", "completion": "mew"}]


def train(tmp_path, model=None, **options):
    tiny_model().save_pretrained(tmp_path / "base")
    tiny_tokenizer().save_pretrained(tmp_path / "base")
    options |= {"max_steps": 1, "eval_fraction": 0, "samples": 0, "quiet": True}
    finetune(model=model() if model else tmp_path / "base", data=DATA, output=tmp_path / "run", **options)
    return tmp_path / "run"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_base_that_changed_is_refused_unless_it_is_named(tmp_path, caplog, dtype):
    run, changed = train(tmp_path, dtype=dtype), tiny_model()
    for precision in ("float32", "bfloat16", "float16"):
        load(run, dtype=precision)
    load(run, quantize="nf4")
    merge(run, tmp_path / "before")
    assert "not those" not in caplog.text

    with torch.no_grad():
        changed.model.layers[1].mlp.up_proj.weight *= 1.02
    changed.save_pretrained(tmp_path / "base")
    for use in (lambda: load(run, dtype="float32"), lambda: load(run, dtype=dtype), lambda: merge(run, tmp_path / "m")):
        with pytest.raises(LoraFfnError, match=r"not those that .* was trained on"):
            use()
    merge(run, tmp_path / "m", model=tmp_path / "base")
    assert "not those" in caplog.text


def test_a_run_on_the_callers_4_bit_model_merges_into_its_checkpoint(tmp_path, caplog):
    def quantized():
        nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        return AutoModelForCausalLM.from_pretrained(tmp_path / "base", quantization_config=nf4, device_map="cpu")

    assert merge(train(tmp_path, quantized), tmp_path / "merged").matrices == 4
    assert "not those" not in caplog.text
