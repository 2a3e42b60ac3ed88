import pytest
import torch

from lora_ffn import add_adapters
from lora_ffn.adapters.attach import switched
from lora_ffn.adapters.token_rows import trained_rows
from lora_ffn.config.engine import EngineOptions
from lora_ffn.engine.kernels import head
from lora_ffn.engine.select import open_engine
from lora_ffn.generation.decode import complete
from tests.engine.oracle import assert_matches_stock, branching_rows, reply, stock, summed_losses
from tests.families import FAMILIES, with_biases
from tests.tiny import randomize_adapters, tiny_model

TOKENS = [0, 2, 150, 265]  # the padding row, two in different slices, and one beyond the base's 264 rows
ROWS = [*branching_rows(), reply([1, 265, 0, 150], [2, 265, 150, 7, 0, 2]), reply([1, 265, 0, 150], [9, 2])]
MODELS = {name: FAMILIES[name] for name in ("llama", "qwen3", "gemma2", "cohere")}
MODELS["biased_head"] = lambda: with_biases(tiny_model("phi"))


def with_rows(base):
    model = randomize_adapters(add_adapters(base, "full", rank=4, tokens=TOKENS)).eval()
    for rows in trained_rows(model):
        rows.data += 0.1 * torch.randn_like(rows)
    return model


@pytest.mark.parametrize("family", MODELS)
def test_losses_and_gradients_equal_stock_pefts(family, monkeypatch):
    monkeypatch.setattr(head, "slice_width", lambda *_: 64)
    model = with_rows(MODELS[family]())
    assert len(trained_rows(model)) == (1 if model.config.tie_word_embeddings else 2)
    engine = open_engine(model, EngineOptions(engine="fast"), longest=64)
    assert_matches_stock(engine, ROWS)
    with switched(model, None), torch.no_grad():
        ids, labels = torch.tensor([[ROWS[-2].input_ids], [ROWS[-2].labels]])
        torch.testing.assert_close(summed_losses(engine, [ROWS[-2]])[0], model(ids, labels=labels).loss * 6)


def test_beside_16_bit_weights_the_rows_are_float32_and_their_gradient_is_near_float32s():
    model = with_rows(FAMILIES["qwen3"]().bfloat16())
    [rows] = trained_rows(model)
    assert rows.dtype == torch.float32
    engine = open_engine(model, EngineOptions(engine="fast"), longest=64)
    exact = with_rows(FAMILIES["qwen3"]().bfloat16()).float()
    assert stock(exact, ROWS)[1].keys() == stock(model, ROWS)[1].keys()
    assert_matches_stock(engine, ROWS, tolerance=0.1, reference=exact)


@pytest.mark.parametrize("family", ["gemma2", "biased_head"])
def test_the_sampler_writes_what_stock_peft_does(family):
    model, prompt = with_rows(MODELS[family]()), [1, 265, 150, 30]
    for rows in trained_rows(model):
        rows.data *= 3
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=12, do_sample=False, eos_token_id=None)[0, 4:]
    assert set(expected.tolist()) & set(TOKENS)
    assert complete(model, [prompt], [], max_new_tokens=12) == [expected.tolist()]
