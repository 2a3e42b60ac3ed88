"""Folders that stock PEFT saved, against the model that saved them."""

import json

import pytest
import torch
from peft import IA3Config, LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from lora_ffn import LoraFfnError, export, load, merge
from tests.exports.test_export import updates
from tests.exports.test_merge import IDS, assert_same_logits
from tests.serving.support import serving
from tests.tiny import CHATML, tiny_model, tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's advice on training
PATTERNS = {"rank_pattern": {"up_proj": 3}, "alpha_pattern": {"v_proj": 20}}
# Whether the base is tied, and the adapter's settings.
KINDS = {
    "patterns": (False, PATTERNS),
    "biases": (False, {"bias": "all", "lora_bias": True}),
    "whole modules": (False, {"modules_to_save": ["lm_head", "input_layernorm"], "use_dora": True}),
    "whole head of a tied base": (True, {"modules_to_save": ["lm_head"]}),
    "kept tied": (True, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "on the embeddings": (True, {"target_modules": ["embed_tokens", "up_proj"]}),
    "on the head": (True, {"target_modules": ["lm_head", "up_proj"]}),
    "tied token rows": (True, {"trainable_token_indices": [41, 45]}),
    "token rows": (False, {"trainable_token_indices": {"embed_tokens": [41], "lm_head": [45]}}),
    "resized": (True, {"size": 270}),
    "resized and trained": (False, {"size": 270, "modules_to_save": ["embed_tokens", "lm_head"]}),
}


def save(tmp_path, tied=False, size=None, kind=LoraConfig, safe=True, **settings):
    tiny_model(tie_word_embeddings=tied, mlp_bias=True, attention_bias=True).save_pretrained(tmp_path / "base")
    tiny_tokenizer().save_pretrained(tmp_path / "base")
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    base.resize_token_embeddings(size, mean_resizing=False)
    tuned = get_peft_model(base, kind(**{"target_modules": ["up_proj", "v_proj"], "task_type": "CAUSAL_LM"} | settings))
    for parameter in tuned.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn(parameter.shape)
    tuned.save_pretrained(tmp_path / "adapter", safe_serialization=safe)
    return tmp_path / "adapter", tuned.eval()


@pytest.mark.parametrize("kind", KINDS)
def test_merged_and_served_it_is_the_model_that_was_saved(kind, tmp_path):
    tied, settings = KINDS[kind]
    folder, tuned = save(tmp_path, tied, **settings)
    assert merge(folder, tmp_path / "merged").error == 0
    assert_same_logits(tmp_path / "merged", tuned)
    stays_tied = kind in ("kept tied", "tied token rows", "resized")
    assert json.loads((tmp_path / "merged/config.json").read_bytes())["tie_word_embeddings"] == stays_tied
    ids = tuned.generate(input_ids=IDS, max_new_tokens=6, do_sample=False)[0, IDS.shape[1] :]
    with serving(folder) as (_, client):
        reply = client.completions.create(model="adapter", prompt=IDS[0].tolist(), max_tokens=6)
    assert reply.choices[0].text == tiny_tokenizer().decode(ids[ids != 2])


def test_its_own_tokenizer_wins_and_gives_the_stop_tokens(tmp_path):
    folder, _ = save(tmp_path)
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = CHATML.replace("<|im_end|>", "<|pad|>")
    tokenizer.save_pretrained(folder)
    merged = merge(folder, tmp_path / "merged").output
    assert AutoTokenizer.from_pretrained(merged).chat_template == tokenizer.chat_template
    assert GenerationConfig.from_pretrained(merged).eos_token_id == [0, 2]


def test_a_gguf_adapter_keeps_each_layers_own_scale(tmp_path):
    folder, tuned = save(tmp_path, **PATTERNS)
    written, layer = updates(export(folder, gguf=tmp_path / "a.gguf").gguf), tuned.get_base_model().model.layers[0]
    for name, module in [("ffn_up", layer.mlp.up_proj), ("attn_v", layer.self_attn.v_proj)]:
        torch.testing.assert_close(written[f"blk.0.{name}.weight"], module.get_delta_weight("default"))


def test_a_gguf_adapter_never_loses_a_whole_module(tmp_path):
    with pytest.raises(LoraFfnError, match=r"model.norm.weight.*--quantize"):
        export(save(tmp_path, modules_to_save=["model.norm"])[0], gguf=tmp_path / "a.gguf")


def test_an_old_bin_file_goes_to_the_hub_as_safetensors_with_no_local_path(tmp_path):
    folder, tuned = save(tmp_path, safe=False)
    tiny_tokenizer().save_pretrained(folder)
    public = export(folder, output=tmp_path / "public", model="someone/tiny").output
    assert not any(str(tmp_path).encode() in file.read_bytes() for file in public.iterdir())
    again = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), public)
    torch.testing.assert_close(again.state_dict(), tuned.state_dict())


def test_a_bin_file_is_read_for_tensors_only(tmp_path):
    folder, _ = save(tmp_path, safe=False)
    torch.save({"a": tmp_path}, folder / "adapter_model.bin")
    with pytest.raises(LoraFfnError, match=r"adapter_model\.bin is damaged"):
        load(folder)


def test_what_cannot_be_used_is_explained_and_leaves_nothing(tmp_path):
    folder, _ = save(tmp_path, kind=IA3Config, feedforward_modules=["up_proj"])
    with pytest.raises(LoraFfnError, match="not a LoRA adapter"):
        merge(folder, tmp_path / "merged")
    with pytest.raises(LoraFfnError, match="not a run folder or a PEFT adapter"):
        merge(tmp_path / "base", tmp_path / "merged")
    folder, _ = save(tmp_path)
    tiny_model(intermediate_size=40).save_pretrained(tmp_path / "base")
    with pytest.raises(LoraFfnError, match="does not fit this model"):
        merge(folder, tmp_path / "merged")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["adapter", "base"]
