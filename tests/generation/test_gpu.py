import copy
import warnings

import pytest
import torch

from lora_ffn.adapters.attach import add_adapters
from lora_ffn.generation.sampler import Sampler
from tests.families import FAMILIES
from tests.generation.support import STOPS, assert_stock_logprobs, sample, watch
from tests.tiny import randomize_adapters

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def on_gpu(family, dtype):
    return randomize_adapters(add_adapters(FAMILIES[family]().to(dtype), "all_linear", rank=4)).cuda().eval()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.float16, 0.02), (torch.bfloat16, 0.1)])
@pytest.mark.parametrize("family", ["llama", "qwen2", "gemma2"])
def test_samples_repeat_and_have_the_stock_logprobs(family, dtype, tolerance):
    model = on_gpu(family, dtype)
    sampler = Sampler(model, STOPS, rows=8)
    completions = sample(model, sampler=sampler)
    assert sampler.windows, "the shared cache served it"
    assert_stock_logprobs(copy.deepcopy(model).float(), completions, tolerance)
    assert [own.logprobs for own in sample(model, rows=8)] == [own.logprobs for own in completions]


def test_a_step_waits_for_the_device_once():
    model = on_gpu("llama", torch.bfloat16)
    sampler = Sampler(model, STOPS, rows=8)
    sample(model, sampler=sampler)
    passes = watch(model)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            sample(model, sampler=sampler)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits = [f"{own.filename}:{own.lineno}" for own in caught if "called a synchronizing" in str(own.message)]
    assert 0 < len(waits) <= len(passes), set(waits)
