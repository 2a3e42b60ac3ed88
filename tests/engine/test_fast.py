import copy
from functools import cache
from unittest.mock import Mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig

from lora_ffn import STRATEGIES, add_adapters
from lora_ffn.engine.attention import dispatch as attention
from lora_ffn.engine.attention import stacked as stacked_attention
from lora_ffn.engine.attention import stacks
from lora_ffn.engine.kernels import head, matmul
from lora_ffn.engine.kernels.frozen import Dense
from lora_ffn.engine.kernels.projection import Projection, project
from lora_ffn.engine.trace import trace
from lora_ffn.engine.tree import build_tree
from lora_ffn.model.layout import find_layout
from tests.engine.oracle import (
    assert_matches_stock,
    backward,
    branching_rows,
    fast,
    forests,
    reply,
    stock,
    summed_losses,
)
from tests.families import FAMILIES
from tests.tiny import tiny_model


@cache
def llama(strategy):
    return fast(strategy=strategy)


@cache
def every_matrix(family):
    return fast(FAMILIES[family](), "all_linear")


@pytest.mark.parametrize("strategy", STRATEGIES)
@given(rows=forests(), tokens=st.integers(1, 64))
def test_loss_and_gradients_equal_stock_on_any_tree_and_split(strategy, rows, tokens):
    engine = llama(strategy)
    assert "prefix tree, fused FFN" in engine.description
    engine.options = engine.options.replace(micro_batch_tokens=tokens)
    assert_matches_stock(engine, rows)


@pytest.mark.parametrize("fused_kernel", [False, True])
@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2"])
def test_rows_longer_than_a_block_and_the_window_with_a_sliced_head(monkeypatch, family, fused_kernel):
    monkeypatch.setattr(attention, "has_fused_kernel", lambda device: fused_kernel)
    monkeypatch.setattr(stacked_attention, "KEPT_SCORES", 20_000)
    monkeypatch.setattr(head, "slice_width", lambda *_: 23)
    rows = branching_rows(prefix=140, count=3, length=130) + branching_rows(seed=1)
    assert_matches_stock(every_matrix(family), rows)


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2"])
@pytest.mark.parametrize("count", [1, 3])
def test_only_a_whole_row_without_window_or_cap_takes_the_causal_kernel(monkeypatch, family, count):
    engine, rows = every_matrix(family), branching_rows(prefix=40, count=3, length=30)[:count]
    monkeypatch.setattr(attention, "LONG_ROW", 1)
    assert_matches_stock(engine, rows)
    monkeypatch.setattr(attention, "stacked_attention", stacked := Mock(wraps=attention.stacked_attention))
    engine.logprobs(rows)
    assert stacked.called != (family == "llama" and count == 1)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("kernel", [matmul._onednn, matmul._transposed])
def test_each_float32_kernel_gives_the_same_gradients(monkeypatch, kernel):
    monkeypatch.setattr(matmul, "float32_kernel", lambda rows: kernel)
    model = tiny_model(hidden_size=96, intermediate_size=128, mlp_bias=True)
    assert_matches_stock(fast(model, "all_linear"), branching_rows())


@pytest.mark.parametrize("smallest", [0.0, 1e-42, 1e-12, 0.01])
def test_a_norm_weight_near_zero_costs_no_accuracy(smallest):
    model = tiny_model()
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.data = torch.linspace(smallest, 2, len(parameter))
    assert_matches_stock(fast(model, "all_linear"), branching_rows())


def test_biases_are_added():
    model = tiny_model(mlp_bias=True, attention_bias=True)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.3)
    assert_matches_stock(fast(model, "full"), branching_rows())


@pytest.mark.parametrize("longest", [16, 17, 30])
def test_a_long_row_does_not_change_the_rope_of_short_ones(longest):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "rope_theta": 100.0}
    model = tiny_model(rope_parameters=rope | {"original_max_position_embeddings": 16, "factor": 32.0})
    assert_matches_stock(fast(model), [reply([5, 6], range(10, 8 + longest)), reply([5, 6], range(30, 38))])


def test_changing_one_row_leaves_the_other_losses_alone():
    rows = branching_rows()
    before = summed_losses(llama("full"), rows)
    rows[2] = reply(rows[2].input_ids[:15], [9, 9, 9])
    unchanged = torch.isclose(summed_losses(llama("full"), rows), before, rtol=1e-6, atol=0)
    assert unchanged.tolist() == [i != 2 for i in range(len(rows))]


def test_a_shared_prefix_is_computed_once():
    engine, sizes = fast(), []
    engine.model.get_input_embeddings().register_forward_hook(lambda _, ids, out: sizes.append(ids[0].numel()))
    backward(engine, [reply([7] * 100, [10 + i, 4, 2]) for i in range(8)], 1.0)
    assert sizes == [100 + 8 * 2]


@pytest.mark.parametrize("dropout", [{"adapter": {"dropout": 0.5}}, {"attention_dropout": 0.5}])
def test_with_dropout_equal_rows_get_their_own_masks(dropout):
    engine = fast(tiny_model(attention_dropout=dropout.get("attention_dropout", 0.0)), adapter=dropout.get("adapter"))
    rows = [reply([5, 6, 7], [8, 9, 10])] * 2
    first, second = backward(engine, rows, 1.0)
    assert first != second
    torch.testing.assert_close(summed_losses(engine, rows), stock(engine.model, rows)[0])


@pytest.mark.parametrize("checkpointing", ["off", "on"])
def test_adapter_dropout_has_the_gradient_of_its_own_masks(checkpointing):
    engine = fast(tiny_model(), "all_linear", {"dropout": 0.3}, activation_checkpointing=checkpointing)

    def loss():
        torch.manual_seed(0)
        return float(backward(engine, branching_rows(prefix=3, count=2, length=3), 1.0).sum())

    loss()
    for parameter, gradient in [(parameter, parameter.grad) for parameter in engine.trainable[:14]]:  # the first layer
        step = 0.003 * gradient / gradient.norm()
        parameter.data += step
        above = loss()
        parameter.data -= 2 * step
        assert (above - loss()) / 0.006 == pytest.approx(float(gradient.norm()), rel=0.01)
        parameter.data += step


def test_a_small_update_survives_bfloat16():
    """Outputs near 1 are 1/128 apart. Rounded twice, an update of 0.003 would vanish from every one of them."""
    model = add_adapters(tiny_model().bfloat16(), "minimal", rank=1, alpha=1)
    gate = model.get_submodule("base_model.model.model.layers.0.mlp.gate_proj")
    x = torch.zeros(128, 32, dtype=torch.bfloat16)
    x[:, 0], x[:, 1] = 1, torch.arange(128) / 512
    with torch.no_grad():
        gate.base_layer.weight.fill_(1)
        gate.lora_A["default"].weight.zero_()[0, 0] = 1
        gate.lora_B["default"].weight.fill_(0.003)
        base = gate.base_layer(x).float()
        assert (gate(x).float() - base).mean() == 0
        assert (project(gate, x).float() - base).mean() == pytest.approx(0.003, rel=0.4)


@pytest.mark.parametrize("native", [False, True])
def test_bfloat16_stays_near_float32(monkeypatch, native):
    monkeypatch.setattr(matmul, "has_bfloat16", lambda device: native)
    matmul.compute_dtype.cache_clear()
    engine = fast(tiny_model().bfloat16(), "full")
    assert_matches_stock(engine, branching_rows(), tolerance=0.05, reference=copy.deepcopy(engine.model).float())
    matmul.compute_dtype.cache_clear()


@pytest.mark.parametrize("family", ["llama", "olmoe", "qwen2_moe"])
def test_a_window_counts_only_where_the_model_applies_it(family):
    """Checkpoints converted from Mistral keep a `sliding_window` that their new family may not use."""
    widths = {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16}
    engine = fast(tiny_model(family, sliding_window=10, use_sliding_window=True, num_experts=8, **widths))
    assert engine.trees
    assert_matches_stock(engine, branching_rows())


def test_an_ffn_that_clamps_large_values_is_not_fused():
    model = tiny_model()
    mlp = model.model.layers[1].mlp
    mlp.forward = lambda x: mlp.down_proj(mlp.act_fn(mlp.gate_proj(x).clamp(max=7)) * mlp.up_proj(x))
    assert [ffn.layer for ffn, _ in fast(model).fused] == [0]


def test_dropout_under_any_name_turns_sharing_off():
    model = tiny_model("biogpt", hidden_dropout_prob=0.1, attention_probs_dropout_prob=0.0)
    assert "no padding" in fast(model, "full").description


def test_an_ffn_keeps_its_own_dropout():
    model = tiny_model("seed_oss", head_dim=8, attention_dropout=0.0, residual_dropout=0.5)
    for layer in model.model.layers:
        layer.self_attn.residual_dropout = 0.0
    first, second = backward(fast(model), [reply([5, 6, 7], [8, 9, 10])] * 2, 1.0)
    assert first != second


@pytest.mark.parametrize("family", ["llama", "mistral"])
@given(prefix=st.integers(1, 70), count=st.integers(2, 4), length=st.integers(3, 50), room=st.integers(0, 40_000))
def test_blocks_may_be_stacked_in_any_way(family, prefix, count, length, room):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stacks, "CPU_SCORES", room)
        assert_matches_stock(every_matrix(family), branching_rows(prefix=prefix, count=count, length=length))


def test_a_well_learned_label_keeps_its_small_gradient_in_bfloat16():
    """Its probability rounds to 1 in 16 bits, where it would cancel against the target."""
    weight = torch.eye(8).bfloat16()
    hidden = (10 * weight[:1]).requires_grad_()
    labels = head.Labels.of(build_tree([reply([3], [0])]), hidden.device)
    [gradient] = torch.autograd.grad(
        -head.label_logprobs(hidden, Projection(Dense(weight), None), labels, head.LogitRule()), hidden
    )
    expected = hidden.double().softmax(1) - weight[:1]
    torch.testing.assert_close(gradient.double(), expected, rtol=0.01, atol=0)


def gradient_error(gradients, exact):
    norm = torch.nn.utils.get_total_norm
    return float(norm([gradients[name] - exact[name] for name in exact]) / norm(exact.values()))


@pytest.mark.parametrize("native", [False, True])
@pytest.mark.parametrize("sizes", [(5, 20), (2, 60)])
def test_large_query_and_key_biases_cost_no_more_accuracy_than_in_stock_bfloat16(monkeypatch, native, sizes):
    """Qwen2's reach the hundreds, in the channels that RoPE turns slowest. One model's rounding is mostly luck."""
    monkeypatch.setattr(matmul, "has_bfloat16", lambda device: native)
    matmul.compute_dtype.cache_clear()
    ours = theirs = 0
    for seed in range(4):
        model = tiny_model("qwen2", hidden_size=128, num_attention_heads=2, num_key_value_heads=1, rope_theta=1e6)
        torch.manual_seed(seed)
        for layer in model.model.layers:
            for projection, size in zip((layer.self_attn.q_proj, layer.self_attn.k_proj), sizes, strict=True):
                projection.bias.data.view(-1, 2, 32)[..., -2:].normal_(std=size)
        engine, rows = fast(model.bfloat16(), "all_linear"), branching_rows(prefix=60, length=40)
        _, exact = stock(copy.deepcopy(engine.model).float(), rows)
        backward(engine, rows, 0.1)
        ours += gradient_error({name: engine.model.get_parameter(name).grad for name in exact}, exact)
        theirs += gradient_error(stock(engine.model, rows)[1], exact)
    matmul.compute_dtype.cache_clear()
    assert ours <= theirs


def test_attention_dropout_has_the_gradient_of_its_own_masks():
    """Also under a soft cap, which no fused kernel offers."""
    tree = build_tree(branching_rows(prefix=3, count=2, length=3))
    query, key, value = (torch.randn(heads, len(tree.tokens), 4, requires_grad=True) for heads in (2, 1, 1))

    def attend(*inputs):
        torch.manual_seed(0)
        return attention.TreeAttention(tree)(*inputs, 0.5, None, 2.0, 0.3)

    assert not torch.allclose(
        attend(query, key, value), attention.TreeAttention(tree)(query, key, value, 0.5, None, 2.0, 0)
    )
    assert torch.autograd.gradcheck(attend, (query, key, value), eps=1e-2, atol=2e-3, rtol=1e-2)


def test_gemma_2_trains_with_attention_dropout():
    engine = fast(tiny_model("gemma2", head_dim=8, attention_dropout=0.1, attn_implementation="eager"))
    first, second = backward(engine, [reply([5, 6, 7], [8, 9, 10])] * 2, 1.0)
    assert engine.trees and first != second


def test_dropout_that_never_runs_leaves_sharing_on():
    assert "prefix tree" in fast(tiny_model("gpt_neox", classifier_dropout=0.1), "full").description


def test_the_adapter_can_be_switched_off_or_exchanged_while_the_engine_is_open():
    engine, rows = fast(strategy="all_linear"), branching_rows()
    with engine.model.disable_adapter():
        losses = summed_losses(engine, rows)
    torch.testing.assert_close(losses, stock(add_adapters(tiny_model()), rows)[0])
    for name, dora in (("other", False), ("dora", True)):
        engine.model.add_adapter(name, LoraConfig(target_modules=["up_proj"], init_lora_weights=False, use_dora=dora))
        engine.model.set_adapter(name)
        torch.testing.assert_close(summed_losses(engine, rows), stock(engine.model, rows)[0])


def test_an_ffn_that_runs_twice_is_computed_at_every_position():
    model = tiny_model(num_hidden_layers=3)
    model.model.layers[1].mlp = model.model.layers[2].mlp
    assert fast().trace.last_ffn.layer == 1
    assert trace(model, find_layout(model)).last_ffn is None


def test_an_ffn_that_attention_follows_is_computed_at_every_position():
    model = tiny_model()
    layer = model.model.layers[1]
    layer.forward = lambda x, **inputs: (y := x + layer.mlp(x)) + layer.self_attn(y, **inputs)[0]
    assert_matches_stock(fast(model), branching_rows())


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("hyperclovax", {"logits_scaling": 4.0}),
        ("recurrent_gemma", {"logits_soft_cap": 0.5, "block_types": ["recurrent", "attention"], "lru_width": 32}),
    ],
)
def test_what_follows_the_head_is_learned_from_the_model(family, settings):
    assert_matches_stock(fast(tiny_model(family, **settings)), branching_rows())
