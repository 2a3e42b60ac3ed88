import json
import shutil
from unittest.mock import Mock

import pytest
import torch
from huggingface_hub import errors
from safetensors.torch import load_file, save_file

from lora_ffn.adapters.attach import add_adapters
from lora_ffn.config.engine import EngineOptions
from lora_ffn.config.model import ModelOptions
from lora_ffn.data.example import IGNORE, Example
from lora_ffn.engine.select import open_engine
from lora_ffn.errors import LoraFfnError
from lora_ffn.model import hardware, load
from lora_ffn.model.layout import count_parameters, find_layout
from lora_ffn.model.nf4 import quantized_layers
from tests.engine.oracle import summed_losses
from tests.families import FAMILIES
from tests.tiny import tiny_model

IDS = torch.arange(10, 30)[None]


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder, tmp_path / "model")


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def loaded(folder, **options):
    return load.load_model(ModelOptions(model=folder, dtype="float32", **options), "cpu")


@pytest.mark.parametrize("family", ["gemma2", "mixtral", "gemma3_multimodal", "mistral3_multimodal"])
def test_a_saved_model_gives_its_logits_again_and_its_config_gives_its_layout(family, tmp_path):
    model = FAMILIES[family]()
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(loaded(tmp_path)(IDS).logits, model(IDS).logits)
    empty = load.empty_model(ModelOptions(model=tmp_path))
    assert find_layout(empty).matrices == find_layout(model).matrices
    assert count_parameters(empty) == model.num_parameters()
    assert load.context_length(empty.config) == 512


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (errors.GatedRepoError, "org/model is gated.*hf auth login"),
        (errors.RepositoryNotFoundError, 'no folder or hub model "org/model"'),
        (errors.RevisionNotFoundError, 'no revision "v2"'),
    ],
)
def test_the_hubs_refusals_are_explained(error, message, monkeypatch):
    refusal = error("refused", response=Mock(headers={}))
    monkeypatch.setattr("transformers.utils.hub.hf_hub_download", Mock(side_effect=refusal))
    with pytest.raises(LoraFfnError, match=message):
        load.load_config(ModelOptions(model="org/model", revision="v2"))


def test_paths_that_hold_no_model_are_explained(tmp_path):
    add_adapters(tiny_model()).save_pretrained(tmp_path / "run")
    for path, message in [
        (tmp_path / "missing", "no folder or hub model"),
        (tmp_path, "has no config.json"),
        (tmp_path / "run", "holds an adapter"),
        (tmp_path / "run" / "adapter_config.json", "is a file"),
    ]:
        with pytest.raises(LoraFfnError, match=message):
            load.load_config(ModelOptions(model=path))


def test_weights_that_would_be_random_are_refused(folder):
    weights = load_file(folder / "model.safetensors")
    del weights["lm_head.weight"]
    save_file(weights, folder / "other.safetensors", {"format": "pt"})
    (folder / "other.safetensors").replace(folder / "model.safetensors")
    with pytest.raises(LoraFfnError, match=r"lacks 1 of the weights.*lm_head"):
        loaded(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"intermediate_size": 40}, "another shape"),
        ({"hidden_size": "wide"}, "Cannot load the config"),
        ({"model_type": "t5"}, "not a decoder-only"),
        ({"model_type": "unheard-of"}, "Cannot load the config"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantised with awq"),
    ],
)
def test_configs_that_cannot_be_trained_are_refused(changes, message, folder):
    edit_config(folder, **changes)
    with pytest.raises(LoraFfnError, match=message):
        loaded(folder)


def test_a_cut_off_weights_file_is_reported(folder):
    (folder / "model.safetensors").write_bytes(b"half")
    with pytest.raises(LoraFfnError, match="Cannot load the weights"):
        loaded(folder)


@pytest.mark.parametrize("family", ["llama", "qwen2", "gpt2", "gemma2"])
def test_a_folder_without_a_tokenizer_is_reported(family, tmp_path):
    FAMILIES[family]().config.save_pretrained(tmp_path)
    with pytest.raises(LoraFfnError, match="tokenizer"):
        load.load_tokenizer(ModelOptions(model=tmp_path))


def test_remote_code_runs_only_on_request(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path)  # so that what transformers adds to sys.path is undone too
    ran = tmp_path / "ran"
    (folder / "custom.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        f"open({str(ran)!r}, 'w').close()\n"
        "class Config(LlamaConfig):\n    model_type = 'custom'\n"
        "class Model(LlamaForCausalLM):\n    config_class = Config\n"
    )
    auto_map = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    edit_config(folder, model_type="custom", auto_map=auto_map)
    for function in (load.load_config, load.load_tokenizer, load.empty_model, load.load_model):
        with pytest.raises(LoraFfnError, match="--trust-remote-code"):
            function(ModelOptions(model=folder))
    assert not ran.exists()
    assert len(find_layout(loaded(folder, trust_remote_code=True)).ffns) == 2
    assert ran.exists()


@pytest.mark.parametrize("saved_quantized", [False, True])
def test_nf4_trains_after_an_evaluation(saved_quantized, tmp_path, monkeypatch):
    bnb = pytest.importorskip("bitsandbytes")
    # On such CPUs bitsandbytes repacks the weights at the first evaluation, into a form with no backward pass.
    monkeypatch.setattr(bnb.nn.modules, "has_avx512bf16", lambda: True)
    original = tiny_model(hidden_size=64, intermediate_size=128)
    original.save_pretrained(tmp_path / "plain")
    base = loaded(tmp_path / "plain", quantize="nf4")
    if saved_quantized:
        base.save_pretrained(tmp_path / "nf4")
        base = loaded(tmp_path / "nf4")
        empty = load.empty_model(ModelOptions(model=tmp_path / "nf4"))
        assert load.quantization(ModelOptions(), empty.config) == "nf4"
        assert count_parameters(empty) == original.num_parameters()
    layers = quantized_layers(base)
    assert [layer.weight.quant_state.quant_type for layer in layers] == ["nf4"] * 14
    assert count_parameters(base) == original.num_parameters()
    packed = [layer.weight.data.clone() for layer in layers]

    model = add_adapters(base, "full")
    with torch.no_grad():
        before = model(IDS, labels=IDS).loss.item()
        assert before == pytest.approx(original(IDS, labels=IDS).loss.item(), rel=0.05)
    model.generate(IDS, max_new_tokens=2)
    engine = open_engine(model, EngineOptions(engine="fast"), longest=IDS.shape[1])
    example = Example(IDS[0].tolist(), [IGNORE, *IDS[0, 1:].tolist()])
    assert summed_losses(engine, [example]).item() / example.label_count == pytest.approx(before, rel=1e-4)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=3e-3)
    for _ in range(5):
        loss = model.train()(IDS, labels=IDS).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert loss < 0.8 * before
    assert all(torch.equal(layer.weight.data, old) for layer, old in zip(layers, packed, strict=True))


def test_nf4_without_bitsandbytes_says_what_to_install(folder, monkeypatch):
    monkeypatch.setattr(load, "find_spec", lambda name: None)
    with pytest.raises(LoraFfnError, match="pip install bitsandbytes"):
        loaded(folder, quantize="nf4")


@pytest.mark.parametrize(("capability", "dtype"), [((7, 5), torch.float16), ((8, 0), torch.bfloat16)])
def test_a_gpu_without_bfloat16_gets_float16(capability, dtype, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert load.resolve_dtype("auto", "cuda") == dtype
    assert load.resolve_dtype("float32", "cuda") == torch.float32


@pytest.mark.parametrize(("limit", "free"), [("1000", 600), ("max", 5000)])
def test_free_memory_keeps_to_a_containers_limit_and_counts_its_file_cache(limit, free, tmp_path, monkeypatch):
    files = {
        "memory.max": limit,
        "memory.current": "900",
        "memory.stat": "anon 400\ninactive_file 300\nactive_file 200",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(hardware, "CGROUP", tmp_path)
    monkeypatch.setattr(hardware.psutil, "virtual_memory", lambda: Mock(available=5000))
    assert hardware.free_memory("cpu") == free


def test_added_tokens_alone_are_no_tokenizer(tmp_path):
    FAMILIES["qwen2"]().config.save_pretrained(tmp_path)
    added = {str(number): {"content": f"<tool{number}>", "special": False} for number in range(1, 6)}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": added}))
    with pytest.raises(LoraFfnError, match="no tokenizer files"):
        load.load_tokenizer(ModelOptions(model=tmp_path))
