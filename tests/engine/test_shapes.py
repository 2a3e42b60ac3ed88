import pytest
import torch

from lora_ffn.adapters.plan import plan_adapters
from lora_ffn.config.model import AdapterOptions
from lora_ffn.engine.memory import Adapters, estimate_memory
from tests.engine import meta


@pytest.mark.parametrize(
    ("shape", "rows", "length", "adapter", "kernels"),
    [
        ("0.5B", 16, 190, {}, 2600),
        ("8B", 16, 190, {}, 3000),
        ("8B", 4, 1024, {"strategy": "all_linear", "dropout": 0.05}, 6400),
        ("8B", 4, 1024, {"dora": True}, 4600),
        ("hybrid", 16, 190, {}, 8500),
        pytest.param("hybrid", 1, 1024, {}, 18000, marks=pytest.mark.slow),
        ("mixture", 1, 190, {}, 6100),
    ],
)
def test_a_step_on_a_gpu_launches_few_kernels_and_fits_its_estimate(monkeypatch, shape, rows, length, adapter, kernels):
    meta.as_on_a_gpu(monkeypatch)
    model, options = meta.base(shape), AdapterOptions(**adapter)
    plan = plan_adapters(model, options)
    adapters = Adapters(plan.targets, plan.stored, options.dora, options.dropout > 0)
    estimate = estimate_memory(model, adapters, rows * length, torch.bfloat16, device=torch.device("cuda"))
    step = meta.step(model, rows, length, **adapter)
    assert step.kernels <= kernels
    assert step.reads == (shape == "hybrid"), "only transformers' own mask code reads, once, before the first layer"
    activations = step.peak - 4 * plan.stored  # the rest is the adapters' gradients
    assert activations <= estimate.activations <= 1.25 * activations
