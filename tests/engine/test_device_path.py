"""What a CPU can check of the code that only a GPU runs."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given

from lora_ffn import supervised
from lora_ffn.engine.attention import dispatch as attention
from lora_ffn.engine.attention import varlen
from lora_ffn.engine.tree import build_tree
from tests.engine.oracle import assert_matches_stock, branching_rows, fast, forests, reply
from tests.families import FAMILIES


def documented_kernel(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, *, scale, window_size, enable_gqa=True):
    """FlashAttention's rule: query i sees keys i + keys - queries - left to i + keys - queries + right."""
    assert cu_seq_q.dtype == cu_seq_k.dtype == torch.int32
    assert max_q >= cu_seq_q.diff().max() and max_k >= cu_seq_k.diff().max()
    assert all(x.is_contiguous() for x in (query, key, value))
    left, right = window_size
    outputs = []
    queries, keys, values = (
        x.transpose(0, 1).split(edges.diff().tolist(), dim=1)
        for x, edges in ((query, cu_seq_q), (key, cu_seq_k), (value, cu_seq_k))
    )
    for q, k, v in zip(queries, keys, values, strict=True):
        ahead = torch.arange(k.shape[1]) - torch.arange(k.shape[1] - q.shape[1], k.shape[1])[:, None]
        seen = (ahead <= right) & ((ahead >= -left) | (left < 0))
        outputs.append(torch.nn.functional.scaled_dot_product_attention(q, k, v, seen, scale=scale, enable_gqa=True))
    return torch.cat(outputs, dim=1).transpose(0, 1)


def use_varlen(patch):
    patch.setattr(attention, "has_varlen_kernel", lambda query, value: True)
    patch.setattr(attention, "cut_blocks", None)  # so that no other path can serve
    patch.setattr(attention, "Stacks", None)
    patch.setattr(varlen, "varlen_attn", documented_kernel)


@given(forests())
def test_chains_give_stock_gradients_on_any_tree(rows):
    with pytest.MonkeyPatch.context() as patch:
        use_varlen(patch)
        engine = fast()
        assert engine.trees
        assert_matches_stock(engine, rows)


@pytest.mark.parametrize("checkpointing", ["off", "on"])
@pytest.mark.parametrize("prefix", [2, 140])
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_chains_honour_windows_and_recomputation(monkeypatch, family, prefix, checkpointing):
    use_varlen(monkeypatch)
    engine = fast(FAMILIES[family](), "all_linear", activation_checkpointing=checkpointing)
    assert engine.trees
    assert_matches_stock(engine, branching_rows(prefix=prefix, count=5, length=40))


def test_many_rows_under_a_long_prefix_go_by_blocks(monkeypatch):
    monkeypatch.setattr(attention, "has_varlen_kernel", lambda query, value: True)
    monkeypatch.setattr(varlen, "varlen_attn", documented_kernel)
    engine = fast()
    monkeypatch.setattr(varlen, "varlen_attn", None)
    assert_matches_stock(engine, [reply([5] * 200, [token, 7]) for token in range(10, 40)])


@pytest.mark.parametrize("window", [None, 8])
def test_pytorchs_own_operator_accepts_the_call(window):
    tree = build_tree(branching_rows())
    nodes, meta = len(tree.tokens), torch.device("meta")
    query, key, value = (torch.empty(heads, nodes, 16, device=meta).bfloat16().requires_grad_() for heads in (4, 2, 2))
    output = varlen.varlen_attention(query, key, value, varlen.Chains.of(tree, meta), 0.25, window)
    output.sum().backward()
    assert (output.shape, key.grad.shape) == ((nodes, 4, 16), key.shape)


@pytest.mark.parametrize("fused_kernel", [False, True])
def test_no_pass_reads_a_value_back_from_the_device(monkeypatch, fused_kernel):
    """A tensor on the meta device has no values, so any read of one raises, `.tolist()` and `.cpu()` included."""
    monkeypatch.setattr(attention, "has_fused_kernel", lambda device: fused_kernel)
    engine = fast()
    engine.model.to("meta")
    engine.device, engine.trainable = torch.device("meta"), [p for p in engine.model.parameters() if p.requires_grad]
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # which knows no meta device
    assert engine.backward(supervised([branching_rows()]))["loss"].is_meta


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_the_padding_that_a_graph_needs_changes_no_gradient(monkeypatch, family):
    """The layers run as they would be captured: on a padded tree, with rounded chains."""

    def kernel(query, key, value, cu_seq_q, cu_seq_k, *sizes, **options):
        used = slice(cu_seq_k[-1])
        return documented_kernel(query, key[used], value[used], cu_seq_q, cu_seq_k, *sizes, **options)

    use_varlen(monkeypatch)
    engine, shapes = fast(FAMILIES[family](), "all_linear"), set()

    def states(layers, inputs, nodes, key):
        shapes.add(tuple(x.shape for x in inputs))
        return layers(*inputs)[nodes]

    monkeypatch.setattr(varlen, "varlen_attn", kernel)
    engine.switch(cuda_graphs="on")
    engine.graphs = SimpleNamespace(states=states)
    for length in (11, 12):
        assert_matches_stock(engine, branching_rows(length=length))
    assert len(shapes) == 1
