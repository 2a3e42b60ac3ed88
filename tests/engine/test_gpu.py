import copy

import pytest
import torch

from lora_ffn import add_adapters, finetune
from lora_ffn.config.engine import EngineOptions
from lora_ffn.engine.select import open_engine
from lora_ffn.runs.record import read_run
from tests.engine.oracle import assert_matches_stock, backward, branching_rows, fast, summed_losses
from tests.families import FAMILIES, HYBRID
from tests.tiny import randomize_adapters, tiny_model

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("float16", 0.02), ("bfloat16", 0.1)])
@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "phi3"])
def test_loss_and_gradients_equal_stock(family, dtype, tolerance):
    base = FAMILIES[family]().to(getattr(torch, dtype))
    model = randomize_adapters(add_adapters(base, "all_linear", rank=4)).cuda().eval()
    engine = open_engine(model, EngineOptions(engine="fast"), longest=512)
    assert engine.trees
    rows = branching_rows(prefix=140, count=5, length=130) + branching_rows(seed=1)
    assert_matches_stock(engine, rows, tolerance, reference=copy.deepcopy(model).float())


@pytest.mark.parametrize("compiled", ["off", "on"])
@pytest.mark.parametrize("family", ["llama", "qwen2", "phi3"])
def test_graphs_follow_new_rows_and_new_weights(family, compiled):
    model = randomize_adapters(add_adapters(FAMILIES[family]().half(), "all_linear", rank=4)).cuda().eval()
    engine = open_engine(model, EngineOptions(engine="fast", compile=compiled), longest=512)
    assert (engine.options.cuda_graphs, engine.options.compile) == ("on", compiled)
    shapes = [(20, 12), (20, 14), (140, 60), (0, 90), (140, 62), (20, 11), (0, 92)]
    for seed, (prefix, length) in enumerate(shapes):
        torch._foreach_mul_([p.data for p in engine.trainable], 0.9)
        rows = branching_rows(prefix=prefix, length=length, seed=seed)
        assert_matches_stock(engine, rows, 0.02, reference=copy.deepcopy(model).float())
    assert 2 <= len(engine.graphs.captured) < len(shapes)


def test_passes_of_one_step_may_share_a_graph():
    engine = fast(FAMILIES["llama"]().to("cuda", torch.float16), micro_batch_tokens=100)
    rows = branching_rows(prefix=0, count=6, length=70)
    assert_matches_stock(engine, rows, 0.02, reference=copy.deepcopy(engine.model).float())
    assert len(engine.graphs.captured) == 1


@pytest.mark.parametrize("adapter", [{"dora": True}, {"dropout": 0.1}])
def test_dora_and_dropout_pass_the_probe(adapter):
    engine = fast(FAMILIES["llama"]().to("cuda", torch.bfloat16), "all_linear", adapter)
    assert engine.trees and engine.fused


def test_a_real_lack_of_memory_is_recovered_from():
    engine = fast(tiny_model(hidden_size=256, intermediate_size=4096, num_hidden_layers=8).to("cuda", torch.bfloat16))
    rows = branching_rows(prefix=0, count=30, length=400)
    expected = summed_losses(engine, rows)
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + 2**29
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        losses = backward(engine, rows, 0.1)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert engine.shortage.lasts
    torch.testing.assert_close(losses, expected, rtol=0.01, atol=0)


def test_no_pass_waits_for_the_device():
    engine = fast(FAMILIES["llama"]().to("cuda", torch.bfloat16))
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses = backward(engine, branching_rows(), 0.1)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert losses.isfinite().all()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_run_learns(tiny_folder, tmp_path, dtype):
    result = finetune(model=tiny_folder, dtype=dtype, engine="fast", max_steps=20, lr=1e-2, output=tmp_path / "run")
    assert result.eval_loss < result.eval_loss_before


@pytest.mark.parametrize("options", [{"quantize": "nf4"}, {"quantize": "int8"}, {"int8_backward": "on"}])
def test_a_run_learns_on_quantised_weights(tiny_folder, tmp_path, options):
    if "nf4" in options.values():
        pytest.importorskip("bitsandbytes")
    result = finetune(model=tiny_folder, engine="fast", max_steps=20, output=tmp_path / "run", **options)
    assert (options | {"cuda_graphs": "on"}).items() <= read_run(tmp_path / "run").settings.items()
    assert result.eval_loss < result.eval_loss_before


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_passes_the_probe_in_bfloat16(family):
    engine = fast(FAMILIES[family]().to("cuda", torch.bfloat16))
    assert engine.trees == (family not in HYBRID)
    assert backward(engine, branching_rows(), 0.1).isfinite().all()
