"""The engine's own DoRA, dropout, padded batches and compiled kernels."""

import pytest
import torch

from lora_ffn import supervised
from lora_ffn.engine.kernels.projection import Projection
from tests.engine.oracle import assert_matches_stock, backward, branching_rows, fast
from tests.families import FAMILIES, HYBRID


@pytest.mark.parametrize("family", HYBRID)
def test_a_hybrid_takes_its_rows_in_one_pass(family):
    engine, passes = fast(FAMILIES[family](), "all_linear"), []
    with engine.layout.layers[0].register_forward_hook(lambda *_: passes.append(1)):
        engine.backward(supervised([branching_rows()]))
    assert len(passes) == 1
    assert_matches_stock(engine, branching_rows())


def test_dropout_has_the_gradient_of_its_own_mask():
    engine = fast(FAMILIES["llama"](), adapter={"dropout": 0.3})
    layer = engine.layout.ffns[0].module.gate_proj.train()
    projection, x = Projection.of(layer), torch.randn(200, layer.in_features, requires_grad=True)
    with torch.no_grad():
        y, kept = projection.forward(x)
        dy = torch.randn_like(y)
        found = projection.backward(dy, x, kept, need_dx=True)[:3]
    assert kept.survivors.float().mean() == pytest.approx(0.7, abs=0.03)
    a, b = projection.a, projection.b
    expected = layer.base_layer(x) + layer.scaling["default"] * (x * kept.survivors / 0.7) @ a.T @ b.T
    torch.testing.assert_close(
        (y, *found), (expected, *torch.autograd.grad(expected, (x, a, b), dy)), rtol=1e-4, atol=1e-4
    )


def test_dora_keeps_the_ffn_fused_beside_biases():
    engine = fast(FAMILIES["llama"](), "all_linear", {"dora": True})
    assert len(engine.fused) == len(engine.layout.ffns)
    assert_matches_stock(engine, branching_rows())


def test_without_a_compiler_the_engine_runs_uncompiled(monkeypatch, caplog):
    def compiled(*_):
        raise RuntimeError("No working C++ compiler found")

    monkeypatch.setattr("lora_ffn.engine.kernels.compiled._with_any_tokens", compiled)
    engine = fast(compile="on")
    assert engine.options.compile == "off"
    assert "Without --compile" in caplog.text
    assert_matches_stock(engine, branching_rows())


@pytest.mark.slow
def test_kernels_are_compiled_once_for_all_lengths():
    engine = fast(FAMILIES["llama"](), "all_linear", compile="on")
    assert engine.options.compile == "on"
    assert_matches_stock(engine, branching_rows())
    with torch.compiler.set_stance("fail_on_recompile"):
        backward(engine, branching_rows(prefix=50, length=31), 0.1)
