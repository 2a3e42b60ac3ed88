import copy
import json
import sys

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, PeftModel, get_peft_model
from torch.distributed.fsdp import fully_shard

from lora_ffn.adapters.attach import adapted, add_adapters
from lora_ffn.adapters.plan import plan_adapters
from lora_ffn.config.model import AdapterOptions
from lora_ffn.errors import LoraFfnError
from tests.families import FAMILIES
from tests.tiny import randomize_adapters, tiny_model

IDS = torch.arange(10, 30)[None]
GATE_UP = ["gate_proj", "up_proj"]


def step(model):
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.01)
    model(input_ids=IDS, labels=IDS).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return model


def b_matrices(model):
    return {name: p.detach().clone() for name, p in model.named_parameters() if "lora_B" in name}


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        ({"rank": 3, "alpha": 4.5}, {"r": 3, "lora_alpha": 4.5}),
        ({"dropout": 0.3}, {"lora_dropout": 0.3}),
        ({"rslora": True}, {"use_rslora": True}),
        ({"dora": True}, {"use_dora": True}),
        ({"layers": "1-2"}, {"layers_to_transform": [1, 2]}),
        ({"attention": True}, {"target_modules": [*GATE_UP, "q_proj", "k_proj", "v_proj", "o_proj"]}),
        # A unit of rank costs 3 · 2 · (32 + 48) = 480.
        ({"budget": 2000}, {"r": 4, "lora_alpha": 8}),
        ({"budget": 2000, "rslora": True}, {"r": 4, "lora_alpha": 16, "use_rslora": True}),
    ],
)
def test_each_option_matches_stock_peft_and_survives_saving(ours, theirs, tmp_path):
    base = tiny_model(num_hidden_layers=3)
    config = LoraConfig(**{"r": 16, "lora_alpha": 32, "target_modules": GATE_UP, "task_type": "CAUSAL_LM"} | theirs)
    logits = []
    for attach in (lambda m: get_peft_model(m, config), lambda m: add_adapters(m, **ours)):
        torch.manual_seed(0)
        model = step(randomize_adapters(attach(copy.deepcopy(base))).train()).eval()
        logits.append(model(IDS).logits)
    torch.testing.assert_close(logits[1], logits[0])
    assert plan_adapters(base, AdapterOptions(**ours)).trainable == model.get_nb_trainable_parameters()[0]

    model.save_pretrained(tmp_path)
    torch.testing.assert_close(PeftModel.from_pretrained(base, tmp_path)(IDS).logits, logits[0])


@pytest.mark.parametrize(
    ("family", "strategy", "names"),
    [("llama", "gate_up", GATE_UP), ("phi3", "minimal", ["gate_up_proj"]), ("lfm2", "gate_up", ["w1", "w3"])],
)
def test_the_saved_config_lists_plain_module_names(family, strategy, names, tmp_path):
    add_adapters(FAMILIES[family](), strategy).save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "adapter_config.json").read_text())
    assert (sorted(saved["target_modules"]), saved["r"], repr(saved["lora_alpha"])) == (names, 16, "32")


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "gemma3_multimodal", "gpt2"])
def test_a_range_of_layers_leaves_the_others_alone(family):
    names = b_matrices(add_adapters(FAMILIES[family](), "all_linear", layers=1))
    assert names
    assert all(".1." in name and "vision" not in name for name in names)


def test_adapters_are_float32_on_a_bfloat16_base():
    model = add_adapters(tiny_model().bfloat16(), "full")
    assert {p.dtype for p in model.parameters() if p.requires_grad} == {torch.float32}
    assert {p.dtype for p in model.parameters() if not p.requires_grad} == {torch.bfloat16}


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("llama", {"strategy": "gate-upp"}, "--strategy"),
        ("llama", {"rank": 0}, "--rank"),
        ("llama", {"layers": "1-2"}, "layers 0-1"),
        ("llama", {"layers": "1-0"}, "rising range"),
        ("llama", {"budget": 319}, "320 parameters at rank 1"),
        ("llama", {"init_adapter": "nowhere"}, "nowhere has no adapter_config.json"),
        ("phi3", {"strategy": "minimal", "dora": True}, "rescale the other half"),
        ("mixtral", {"dora": True}, "DoRA on stacked experts"),
        ("mixtral", {"dropout": 0.1}, "Omit --dropout"),
    ],
)
def test_impossible_requests_are_refused_with_the_reason(family, options, message):
    with pytest.raises(LoraFfnError, match=message):
        add_adapters(FAMILIES[family](), **options)


def test_half_of_an_interleaved_matrix_is_refused():
    model = tiny_model("gpt_oss", num_local_experts=4, num_experts_per_tok=2, head_dim=8)
    with pytest.raises(LoraFfnError, match="interleaves"):
        add_adapters(model, "minimal")


def test_adapting_twice_is_refused():
    with pytest.raises(LoraFfnError, match="already has adapters"):
        add_adapters(add_adapters(tiny_model()))


@pytest.mark.parametrize("family", ["llama", "phi3", "mixtral"])
def test_adapted_leaves_the_model_as_found_even_after_an_error(family):
    model = FAMILIES[family]()
    model.lm_head.requires_grad_(False)

    def state():
        modules = [(name, m, m.training, len(m._forward_pre_hooks)) for name, m in model.named_modules()]
        parameters = {name: (p.requires_grad, p.tolist()) for name, p in model.named_parameters()}
        return modules, parameters, set(vars(model)), model.config.to_dict()

    before = state()
    with pytest.raises(KeyError), adapted(model, AdapterOptions(strategy="minimal")) as peft_model:
        step(peft_model.train())
        raise KeyError
    assert state() == before


@pytest.mark.parametrize("family", ["phi3", "mixtral"])
@pytest.mark.parametrize(("strategy", "idle"), [("minimal", 1), ("minimal_up", 0)])
def test_a_masked_half_stays_zero_in_a_copy_and_after_continuing(family, strategy, idle, tmp_path):
    first = step(copy.deepcopy(add_adapters(FAMILIES[family](), strategy, rank=2)))
    first.save_pretrained(tmp_path)
    continued = step(add_adapters(FAMILIES[family](), init_adapter=tmp_path))
    for name, b in b_matrices(continued).items():
        assert not b.chunk(2)[idle].any()
        assert not torch.equal(b, b_matrices(first)[name])


@pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")
@pytest.mark.parametrize("unit", ["layers.0", "layers.0.mlp.gate_up_proj.lora_B.default"])
def test_a_masked_half_stays_zero_when_sharded(unit, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    model = add_adapters(FAMILIES["phi3"](), "minimal")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        mesh = dist.init_device_mesh("cpu", (1,))
        fully_shard(model.model.model.get_submodule(unit), mesh=mesh)
        for b in b_matrices(step(fully_shard(model, mesh=mesh))).values():
            assert [bool(half.any()) for half in b.full_tensor().chunk(2)] == [True, False]
    finally:
        dist.destroy_process_group()


def test_an_untrained_half_adapter_is_masked_by_the_strategy_it_is_continued_with(tmp_path):
    add_adapters(FAMILIES["phi3"](), "minimal").save_pretrained(tmp_path)
    continued = step(add_adapters(FAMILIES["phi3"](), "minimal", init_adapter=tmp_path))
    assert [[bool(half.any()) for half in b.chunk(2)] for b in b_matrices(continued).values()] == [[True, False]] * 2


@pytest.mark.parametrize(("family", "dora"), [("llama", False), ("llama", True), ("qwen3_moe", False)])
def test_continuing_keeps_the_saved_adapter_and_moves_every_b(family, dora, tmp_path):
    first = step(add_adapters(FAMILIES[family](), "all_linear", rank=3, dora=dora))
    first.save_pretrained(tmp_path)
    plan = plan_adapters(FAMILIES[family]().to("meta"), AdapterOptions(init_adapter=tmp_path))
    assert (plan.rank, plan.trainable) == (3, first.get_nb_trainable_parameters()[0])

    continued = add_adapters(FAMILIES[family](), init_adapter=tmp_path)
    torch.testing.assert_close(continued(IDS).logits, first(IDS).logits)
    before, after = b_matrices(first), b_matrices(step(continued))
    assert not any(torch.equal(before[name], after[name]) for name in before)


def test_continuing_on_a_bfloat16_base_does_not_round_the_adapter(tmp_path):
    first = randomize_adapters(add_adapters(tiny_model()))
    first.save_pretrained(tmp_path)
    continued = add_adapters(tiny_model().bfloat16(), init_adapter=tmp_path)
    torch.testing.assert_close(b_matrices(continued), b_matrices(first), rtol=0, atol=0)


@pytest.mark.parametrize("change", [{"intermediate_size": 40}, {"num_hidden_layers": 1}])
def test_an_adapter_of_another_model_is_refused(change, tmp_path):
    add_adapters(tiny_model()).save_pretrained(tmp_path)
    with pytest.raises(LoraFfnError, match="does not fit this model"):
        add_adapters(tiny_model(**change), init_adapter=tmp_path)


def test_an_adapter_of_a_shallower_model_is_refused(tmp_path):
    add_adapters(tiny_model(num_hidden_layers=1)).save_pretrained(tmp_path)
    with pytest.raises(LoraFfnError, match="does not fit"):
        add_adapters(tiny_model(), init_adapter=tmp_path)


def test_stock_activation_checkpointing_gives_the_same_update():
    def trained(checkpointing):
        model = add_adapters(FAMILIES["phi3"](), "minimal")
        if checkpointing:
            model.gradient_checkpointing_enable()
        return b_matrices(step(model.train()))

    torch.testing.assert_close(trained(True), trained(False))


def test_a_model_with_its_own_checkpointing_keeps_no_hooks_of_pefts():
    model = tiny_model()
    model.gradient_checkpointing_enable()
    hooks = [dict(module._forward_hooks) for module in model.modules()]
    with adapted(model, AdapterOptions()):
        pass
    assert [module._forward_hooks for module in model.modules()] == hooks


def test_an_adapter_that_rewrote_its_base_is_refused(tmp_path):
    config = LoraConfig(r=2, target_modules=["up_proj"], init_lora_weights="pissa")
    get_peft_model(tiny_model(), config).save_pretrained(tmp_path)
    with pytest.raises(LoraFfnError, match="rewrites the base"):
        add_adapters(tiny_model(), init_adapter=tmp_path)
