import copy

import pytest
import torch

from lora_ffn import add_adapters, finetune
from lora_ffn.config.engine import EngineOptions
from lora_ffn.engine.select import open_engine
from tests.engine.oracle import assert_matches_stock, backward, branching_rows, fast
from tests.families import FAMILIES
from tests.tiny import randomize_adapters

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
