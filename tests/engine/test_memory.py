import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from lora_ffn import LoraFfnError, add_adapters
from lora_ffn.config.engine import EngineOptions
from lora_ffn.engine import memory
from lora_ffn.engine.select import open_engine
from tests.engine.oracle import backward, reply
from tests.tiny import tiny_model

CPU, GPU, GIB = torch.device("cpu"), torch.device("cuda"), 2**30
ADAPTERS = memory.Adapters(stored=18_874_368)


@pytest.fixture(scope="module")
def llama_8b():
    config = LlamaConfig(vocab_size=128256, intermediate_size=14336, num_key_value_heads=8)
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config)


def test_an_8b_model_fits_a_16_gb_card_only_in_4_bits(llama_8b, monkeypatch):
    monkeypatch.setattr(memory, "free_memory", lambda device: 15 * GIB)
    memory.check_fits(llama_8b, ADAPTERS, 2048, torch.float16, GPU, quantized="nf4")
    with pytest.raises(LoraFfnError, match=r"15\.0 GiB free.*--quantize nf4"):
        memory.check_fits(llama_8b, ADAPTERS, 2048, torch.float16, GPU, quantized=None)


def test_weights_are_counted_from_the_published_size(llama_8b):
    assert memory.estimate_memory(llama_8b, memory.Adapters(), 1, torch.bfloat16).weights == 2 * 8_030_261_248


@pytest.mark.parametrize(("long_row", "dropout"), [(1, 0), (1000, 0), (1, 0.1)])
def test_the_estimate_covers_what_autograd_keeps(monkeypatch, long_row, dropout):
    monkeypatch.setattr("lora_ffn.engine.attention.dispatch.LONG_ROW", long_row)
    base = tiny_model(num_hidden_layers=16, attention_dropout=float(dropout)).train()
    estimate = memory.estimate_memory(base, memory.Adapters(), 400, torch.float32, device=CPU).activations
    engine = open_engine(add_adapters(base, "gate_up", rank=2), EngineOptions(), longest=400)
    kept = {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        backward(engine, [reply([3], [5] * 400)], 1.0)
    assert sum(kept.values()) == pytest.approx(estimate, rel=0.25)


@pytest.mark.parametrize(("free", "checkpointing"), [(GIB, False), (6 * 2**20, True)])
def test_checkpointing_turns_on_only_when_the_longest_row_needs_it(monkeypatch, free, checkpointing):
    monkeypatch.setattr(memory, "free_memory", lambda device: free)
    engine = open_engine(add_adapters(tiny_model(num_hidden_layers=8)), EngineOptions(), longest=500)
    assert (engine.kept_tokens < 500) == checkpointing
    assert (engine.options.micro_batch_tokens < 4096) == checkpointing
