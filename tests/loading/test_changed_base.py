import json

import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from lora_ffn import LoraFfnError, add_adapters, export, finetune, generate, load, merge
from tests.tiny import tiny_model, tiny_tokenizer

DATA = [{"prompt": "cat", "completion": "mew"}]
OPTIONS = {"data": DATA, "max_steps": 1, "eval_fraction": 0, "samples": 0, "quiet": True}


def train(tmp_path, model=None, **options):
    tiny_model().save_pretrained(tmp_path / "base")
    tiny_tokenizer().save_pretrained(tmp_path / "base")
    finetune(model=model() if model else tmp_path / "base", output=tmp_path / "run", **OPTIONS | options)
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


def nudged():
    """One value, the last of its matrix, moved by less than bfloat16 can hold."""
    model = tiny_model()
    model.model.layers[0].mlp.down_proj.weight.data[-1, -1] += 1e-6
    return model


def rewrite(run, change):
    record = json.loads((run / "run.json").read_bytes())
    (run / "run.json").write_text(json.dumps(record | change(record)))


def test_one_changed_value_is_noticed_by_every_use_in_every_precision(tmp_path, caplog):
    run = train(tmp_path, dtype="bfloat16", save_every=1)
    finetune(model=tmp_path / "base", init_adapter=run, output=tmp_path / "same", **OPTIONS)
    assert "not those" not in caplog.text
    nudged().save_pretrained(tmp_path / "base")
    for options in ({"dtype": "float16"}, {"dtype": "bfloat16"}, {"quantize": "nf4"}):
        with pytest.raises(LoraFfnError, match="not those"):
            load(run, **options)
    for use in (lambda: merge(run, tmp_path / "merged"), lambda: export(run, gguf=tmp_path / "a.gguf")):
        with pytest.raises(LoraFfnError, match="not those"):
            use()
    finetune(model=tmp_path / "base", init_adapter=run, output=tmp_path / "next", **OPTIONS)
    assert "not those" in caplog.text
    rewrite(run, lambda record: {"results": {}})
    with pytest.raises(LoraFfnError, match="weights have changed"):
        finetune(model=tmp_path / "base", output=run, resume=True, dtype="bfloat16", **OPTIONS)


def test_equal_weights_in_other_files_are_the_same_base_and_swapped_layers_are_not(tmp_path, caplog):
    run, model = train(tmp_path), tiny_model()
    model.double().save_pretrained(tmp_path / "sharded", max_shard_size="60KB")
    model.config.save_pretrained(tmp_path / "pickled")
    torch.save(model.state_dict(), tmp_path / "pickled/pytorch_model.bin")
    for copy in ("sharded", "pickled"):
        load(run, model=tmp_path / copy)
    assert "not those" not in caplog.text
    model.model.layers = model.model.layers[::-1]
    model.save_pretrained(tmp_path / "base")
    with pytest.raises(LoraFfnError, match="not those"):
        load(run)


def test_a_model_in_memory_is_compared_by_its_values(tmp_path, caplog):
    run = train(tmp_path, dtype="float32")
    generate(run, "cat", model=tiny_model(), max_new_tokens=1)
    assert "not those" not in caplog.text
    generate(run, "cat", model=nudged(), max_new_tokens=1)
    add_adapters(nudged(), init_adapter=run)
    assert caplog.text.count("not those") == 2


def test_a_run_on_weights_that_the_caller_changed_is_not_of_their_files(tmp_path):
    def changed():
        model = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
        model.load_state_dict(nudged().state_dict())
        return model

    with pytest.raises(LoraFfnError, match="not those"):
        load(train(tmp_path, changed), dtype="float32")


def test_a_run_with_only_a_fingerprint_is_checked_by_it(tmp_path):
    run, changed = train(tmp_path, dtype="float32"), tiny_model()
    rewrite(run, lambda record: {"base": {key: record["base"][key] for key in ("name", "revision", "fingerprint")}})
    load(run, dtype="float32")
    changed.model.norm.weight.data *= 2
    changed.save_pretrained(tmp_path / "base")
    for use in (lambda: load(run, dtype="float32"), lambda: export(run, gguf=tmp_path / "a.gguf")):
        with pytest.raises(LoraFfnError, match="not those"):
            use()
