import json
from dataclasses import replace

import pytest
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from lora_ffn import LoraFfnError
from lora_ffn.cli import main
from lora_ffn.evaluation.evaluate import evaluate
from lora_ffn.exports import merge as merging
from lora_ffn.exports.merge import merge
from lora_ffn.runs.record import read_run
from tests.families import FAMILIES
from tests.tiny import CHATML, tiny_model

IDS = torch.arange(40, 60)[None]


@torch.no_grad()
def assert_same_logits(folder, tuned):
    base = tuned.get_base_model()
    merged = type(base).from_pretrained(folder, attn_implementation=base.config._attn_implementation)
    torch.testing.assert_close(merged(IDS).logits, tuned(input_ids=IDS).logits, atol=5e-5, rtol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_merged_model_gives_the_adapters_logits(family, make_run, tmp_path):
    run, tuned = make_run(FAMILIES[family]())
    assert merge(run, tmp_path / "merged").error == 0
    assert_same_logits(tmp_path / "merged", tuned)


@pytest.mark.parametrize(
    ("family", "options"),
    [("llama", {"rslora": True}), ("llama", {"dora": True}), ("gpt2", {"dora": True}), ("phi3", {"layers": "1-1"})],
)
def test_variants_merge(family, options, make_run, tmp_path):
    run, tuned = make_run(FAMILIES[family](), **options)
    merge(run, tmp_path / "merged")
    assert_same_logits(tmp_path / "merged", tuned)


def test_a_checkpoint_without_the_models_prefix_merges(make_run, tmp_path):
    run, tuned = make_run(FAMILIES["gpt2"]())
    tensors = {}
    for shard in (tmp_path / "base").glob("model*"):
        tensors |= {} if shard.suffix == ".json" else {key: value.clone() for key, value in load_file(shard).items()}
        shard.unlink()
    save_file({k.removeprefix("transformer."): v for k, v in tensors.items()}, tmp_path / "base/model.safetensors")
    merge(run, tmp_path / "merged")
    assert_same_logits(tmp_path / "merged", tuned)


def test_shards_are_written_one_by_one(make_run, tmp_path, monkeypatch):
    monkeypatch.setattr(merging, "_SHARD_BYTES", (1, 2**31))
    run, tuned = make_run(tiny_model(tie_word_embeddings=True))
    merge(run, tmp_path / "merged")
    assert len(list((tmp_path / "merged").glob("model-*.safetensors"))) >= 5
    assert_same_logits(tmp_path / "merged", tuned)


@pytest.mark.parametrize(("std", "dtype"), [(1e-4, "float32"), (0.05, "bfloat16")])
def test_bfloat16_is_kept_only_if_the_update_survives_it(std, dtype, make_run, tmp_path):
    run, tuned = make_run(tiny_model().bfloat16(), std=std, settings={"dtype": "bfloat16"})
    result = merge(run, tmp_path / "merged")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert (result.dtype, merged.dtype) == (dtype, getattr(torch, dtype))
    layer = tuned.get_base_model().model.layers[0].mlp.up_proj
    kept, update = merged.model.layers[0].mlp.up_proj.weight - layer.weight, layer.get_delta_weight("default")
    assert (kept * update).sum() / update.square().sum() > 0.99


def test_the_reported_error_is_that_of_the_saved_weights(make_run, tmp_path, caplog):
    run, tuned = make_run(tiny_model().bfloat16(), std=1e-4)
    result = merge(run, tmp_path / "merged", dtype="bfloat16")
    saved, base = (AutoModelForCausalLM.from_pretrained(tmp_path / name) for name in ("merged", "base"))
    saved, base, exact = (
        torch.nn.utils.parameters_to_vector(model.float().parameters()).detach()
        for model in (saved, base, tuned.merge_and_unload())
    )
    assert result.error == pytest.approx(float((saved - exact).norm() / (exact - base).norm()), rel=1e-3)
    assert "--dtype float32 keeps it" in caplog.text


def test_a_run_trained_on_nf4_merges_into_the_unquantised_weights(make_run, tmp_path):
    run, tuned = make_run(tiny_model(), settings={"quantize": "nf4"})
    merge(run, tmp_path / "merged")
    assert_same_logits(tmp_path / "merged", tuned)


def test_a_base_that_is_stored_quantised_is_refused(make_run, tmp_path):
    run, _ = make_run(tiny_model())
    config = json.loads((tmp_path / "base/config.json").read_text())
    config["quantization_config"] = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    (tmp_path / "base/config.json").write_text(json.dumps(config))
    with pytest.raises(LoraFfnError, match="unquantised checkpoint as --model"):
        merge(run, tmp_path / "merged")


def test_the_folder_stands_alone_stops_and_keeps_the_gain(run, rows, tmp_path, capsys):
    main(["merge", str(run), "--output", str(tmp_path)])
    assert "0.00%" in capsys.readouterr().out
    assert not list(tmp_path.glob("adapter*"))
    model, tokenizer = AutoModelForCausalLM.from_pretrained(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "DOG 3"}]
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    output = model.generate(**inputs, max_new_tokens=20)[0, inputs["input_ids"].shape[1] :]
    assert tokenizer.decode(output) == "woof<|im_end|>"
    merged, adapter = (evaluate(folder, data=rows, base=False, dtype="float32") for folder in (tmp_path, run))
    assert merged.totals["loss"] == pytest.approx(adapter.totals["loss"], rel=1e-4)


def test_rope_is_kept_and_truncation_and_an_invalid_generation_config_are_not(make_run, tmp_path):
    rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 123.0}
    run, _ = make_run(tiny_model(rope_parameters=rope))
    (tmp_path / "base/generation_config.json").write_text('{"do_sample": false, "temperature": 0.1, "eos_token_id": 7}')
    tokenizer = AutoTokenizer.from_pretrained(run)
    tokenizer.backend_tokenizer.enable_truncation(4)
    tokenizer.save_pretrained(run)
    folder = merge(run, tmp_path / "merged").output
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    assert model.config.rope_parameters == rope
    assert model.generation_config.eos_token_id == [2]
    assert tokenizer.chat_template == CHATML
    assert json.loads((folder / "tokenizer.json").read_bytes())["truncation"] is None
    model.save_pretrained(tmp_path / "again")  # validates the generation config


def test_nothing_is_merged_onto_existing_files(run, tiny_folder):
    for output in (run, tiny_folder, run / "run.json"):
        with pytest.raises(LoraFfnError, match="not an empty folder"):
            merge(run, output)


def test_a_full_disk_leaves_no_half_written_model(run, tmp_path, monkeypatch):
    def fail(tensors, path, metadata):
        path.write_bytes(b"half")
        raise SafetensorError("I/O error: No space left on device (os error 28)")

    monkeypatch.setattr(merging, "save_file", fail)
    with pytest.raises(LoraFfnError, match="No space left"):
        merge(run, tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_moved_base_and_an_unfinished_run_are_explained(make_run, tmp_path):
    run, tuned = make_run(tiny_model())
    (tmp_path / "base").rename(tmp_path / "moved")
    with pytest.raises(LoraFfnError, match="If it has moved, pass --model"):
        merge(run, tmp_path / "merged")
    assert_same_logits(merge(run, tmp_path / "merged", model=tmp_path / "moved").output, tuned)
    (run / "adapter_model.safetensors").unlink()
    (run / "adapter_config.json").unlink()
    replace(read_run(run), results={}).write(run)
    with pytest.raises(LoraFfnError, match="has not finished"):
        merge(run, tmp_path / "other")
