"""Every family with every strategy, against stock transformers and PEFT."""

import copy
import functools
import re

import pytest
import torch
from peft import PeftModel

from lora_ffn.adapters.attach import add_adapters
from lora_ffn.adapters.plan import plan_adapters
from lora_ffn.config.engine import EngineOptions
from lora_ffn.config.model import AdapterOptions
from lora_ffn.data.example import IGNORE, Example
from lora_ffn.engine.select import open_engine
from lora_ffn.errors import LoraFfnError
from lora_ffn.model.layout import find_layout
from tests.engine.oracle import backward
from tests.families import FAMILIES, HYBRID, WINDOW, build
from tests.tiny import randomize_adapters

ROLES = {
    "full": {"gate", "up", "down"},
    "gate_up": {"gate", "up"},
    "minimal": {"gate"},
    "minimal_up": {"up"},
    "down": {"down"},
    "attention": {"attention"},
    "all_linear": {"gate", "up", "down", "attention"},
}
CLASSIC = ("gpt2", "opt")
CASES = [(family, name) for family in FAMILIES for name in ROLES if not (family in CLASSIC and name == "gate_up")]
# Written from the modelling code of each family, apart from the package's own search.
NAMES = {
    "gate": r"\.(gate_proj|w1)\.weight$",
    "up": r"\.(up_proj|w3|c_fc|fc1)\.weight$",
    "down": r"\.(down_proj|w2|mlp\.c_proj|fc2)(\.weight)?$",
    "attention": r"\.(self_attn|attn|linear_attn|conv)\.(\w*proj\w*|c_attn)\.weight$",
}
RANK = 2

# A shared prefix and a branch, both longer than the sliding window, and a row that shares nothing.
PREFIX = list(range(10, 12 + WINDOW))
ROWS = [[*PREFIX, *range(40, 42 + WINDOW)], [*PREFIX, 90, 91], [7, 8, 9]]
EXAMPLES = [Example(row, [IGNORE, IGNORE, *row[2:]]) for row in ROWS]
EVERY_TOKEN = torch.arange(3, 259).view(16, 16)  # enough to reach every expert and to open every ReLU


@functools.cache
def built(family):
    return FAMILIES[family]()


def parts(model):
    """Each weight of the model with its role, a fused matrix as its two halves."""
    for name, weight in model.state_dict().items():
        if "vision_tower" in name:
            yield name, None, weight
        elif "gate_up_proj" in name:
            gate, up = weight.chunk(2, dim=-2)
            yield f"{name}:gate", "gate", gate
            yield f"{name}:up", "up", up
        else:
            yield name, next((role for role, pattern in NAMES.items() if re.search(pattern, name)), None), weight


def stock_losses(model):
    def loss(example):
        logits = model(input_ids=torch.tensor([example.input_ids]), use_cache=False).logits[0]
        return torch.nn.functional.cross_entropy(logits[:-1], torch.tensor(example.labels[1:]), reduction="sum")

    return torch.stack([loss(example) for example in EXAMPLES])


def check_fast_engine(model):
    """Compare its losses and gradients with the stock model's, one row at a time, and return its description."""
    trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
    expected = stock_losses(model)
    gradients = torch.autograd.grad(expected.sum(), list(trainable.values()))
    engine = open_engine(model, EngineOptions(engine="fast"), longest=len(ROWS[0]))
    torch.testing.assert_close(backward(engine, EXAMPLES, 1.0), expected.detach(), rtol=1e-4, atol=0)
    for (name, parameter), gradient in zip(trainable.items(), gradients, strict=True):
        assert (parameter.grad - gradient).norm() <= 1e-4 * gradient.norm(), name
    return engine.description


@pytest.mark.parametrize(("family", "strategy"), CASES)
def test_a_strategy_trains_exactly_its_matrices_as_the_stock_model_would(family, strategy, tmp_path):
    base = built(family)
    plan = plan_adapters(base, AdapterOptions(strategy=strategy, rank=RANK))
    torch.manual_seed(0)
    model = add_adapters(copy.deepcopy(base), strategy, rank=RANK)
    trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}

    # One step of an ordinary trainer, which also makes B non-zero for what follows.
    optimizer = torch.optim.AdamW(trainable.values(), lr=0.02, weight_decay=0.1, eps=1e-20)
    model(input_ids=EVERY_TOKEN, labels=EVERY_TOKEN).loss.backward()
    optimizer.step()
    optimizer.zero_grad()

    assert plan.stored == model.get_nb_trainable_parameters()[0]
    assert plan.trainable == sum(int(p.count_nonzero()) for p in trainable.values())
    assert eval(plan.formula_with_numbers.replace("·", "*")) == plan.trainable
    assert plan.total_parameters == base.num_parameters()

    description = check_fast_engine(model)
    assert ("prefix tree" in description) == (family not in HYBRID)
    assert ("fused FFN" in description) == (family not in (*CLASSIC, "mixtral"))

    model.save_pretrained(tmp_path)
    reloaded = PeftModel.from_pretrained(copy.deepcopy(base), tmp_path)
    with torch.no_grad():
        torch.testing.assert_close(reloaded(EVERY_TOKEN[:1]).logits, model(EVERY_TOKEN[:1]).logits)

    roles = {"up"} if family in CLASSIC and strategy == "minimal" else ROLES[strategy]
    merged = {name: weight for name, _, weight in parts(reloaded.merge_and_unload())}
    changed = {name for name, _, weight in parts(base) if not torch.equal(weight, merged[name])}
    assert changed == {name for name, role, _ in parts(base) if role in roles}


@pytest.mark.parametrize("family", ["llama", "phi3"])
@pytest.mark.parametrize("options", [{"dora": True}, {"rslora": True}, {"layers": "1"}])
def test_the_fast_engine_honours_the_adapter_options(family, options):
    model = randomize_adapters(add_adapters(copy.deepcopy(built(family)), "all_linear", rank=RANK, **options))
    check_fast_engine(model)


@pytest.mark.parametrize("family", CLASSIC)
def test_gate_up_is_refused_where_there_is_no_gate(family):
    with pytest.raises(LoraFfnError, match=r"no gate.*--strategy full"):
        add_adapters(built(family), "gate_up")


@pytest.mark.parametrize(
    ("family", "kinds", "activation"),
    [
        ("llama", ["gated", "gated"], "silu"),
        ("gemma2", ["gated", "gated"], "gelu_pytorch_tanh"),
        ("lfm2", ["gated", "gated"], "silu"),
        ("phi3", ["fused", "fused"], "silu"),
        ("qwen3_moe", ["gated", "experts"], "silu"),
        ("gpt2", ["classic", "classic"], "gelu_new"),
        ("opt", ["classic", "classic"], "relu"),
    ],
)
def test_the_layout_names_the_kind_and_the_activation_with_or_without_adapters(family, kinds, activation):
    bare = find_layout(built(family))
    wrapped = find_layout(add_adapters(copy.deepcopy(built(family)), "all_linear"))
    assert ([ffn.kind for ffn in bare.ffns], bare.activation) == (kinds, activation)
    assert wrapped.matrices == bare.matrices


def test_a_model_with_no_ffn_is_refused():
    with pytest.raises(LoraFfnError, match=r"MambaForCausalLM.*no feed-forward block"):
        add_adapters(build("mamba", vocab_size=32, hidden_size=8, num_hidden_layers=1))


def test_experts_in_an_unknown_form_are_refused_rather_than_passed_over():
    model = FAMILIES["qwen3_moe"]()
    experts = model.model.layers[1].mlp.experts
    experts.other_name = experts.down_proj
    del experts.down_proj
    with pytest.raises(LoraFfnError, match=r"layers\.1\.mlp\.experts.*not supported"):
        add_adapters(model)
