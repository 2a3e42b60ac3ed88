import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from lora_ffn import add_adapters, compare, evaluate, finetune
from lora_ffn.config.engine import EngineOptions
from lora_ffn.config.model import ModelOptions
from lora_ffn.engine import select, speedups
from lora_ffn.engine.kernels import frozen, int8
from lora_ffn.engine.kernels.int8 import Int8Matrix
from lora_ffn.engine.quantize import Int8Linear, quantize_int8
from lora_ffn.loading.base import load_base_model
from lora_ffn.model.layout import count_parameters, find_layout
from lora_ffn.runs import read_run
from tests.engine.oracle import assert_matches_stock, backward, branching_rows, fast, summed_losses
from tests.families import FAMILIES, MIXTURES
from tests.tiny import randomize_adapters, tiny_model

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def int8_instructions(monkeypatch):
    """PyTorch has the product on every CPU, though slowly."""
    for module in (frozen, speedups):
        monkeypatch.setattr(module, "has_int8", lambda device: True)


def error(found, expected):
    return float((found.double() - expected).norm() / expected.norm())


@given(
    st.sampled_from([torch.bfloat16, torch.float16, torch.float32]),
    st.integers(1, 40),
    st.sampled_from([8, 48, 64, 192]),
    st.sampled_from([8, 72, 128]),
    st.booleans(),
    st.integers(-2, 1),
)
def test_products_are_within_two_percent(dtype, tokens, d_in, d_out, smoothed, exponent):
    torch.manual_seed(tokens)
    matrix, x, dy = (torch.randn(shape).to(dtype) for shape in [(d_in, d_out), (tokens, d_in), (tokens, d_out)])
    x, dy = x * 10.0**exponent, dy * 10.0**exponent
    packed = Int8Matrix.of(matrix, torch.randn(64, d_in) if smoothed else None)
    y, dx = x.double() @ matrix.double(), dy.double() @ matrix.double().T
    assert error(packed.dense(torch.float32), matrix.double()) < 0.01
    assert error(packed.addmm(None, x), y) < 0.02 and error(packed.addmm(y.to(dtype), x), 2 * y) < 0.01
    assert error(packed.addmm_transposed(None, dy), dx) < 0.02
    assert packed.addmm(None, x).dtype == dtype


def test_the_largest_value_never_wraps_round_and_zeros_stay_zero():
    every = torch.arange(2**15, dtype=torch.int16).view(torch.bfloat16)[:, None]
    values, _ = int8._quantize(every[(every > 1e-25) & every.isfinite()][:, None])
    assert values.min() >= 125
    assert not Int8Matrix.of(torch.zeros(8, 8), torch.zeros(2, 8)).addmm(None, torch.zeros(3, 8)).any()


def test_smoothing_saves_the_small_channels_beside_an_outlier():
    torch.manual_seed(0)
    x, matrix = torch.randn(2, 64, 256), torch.randn(256, 64)
    x[..., 5], matrix[5] = 100, matrix[5] / 100
    plain, smoothed = (error(Int8Matrix.of(matrix, s).addmm(None, x[0]), x[0] @ matrix) for s in (None, x[1]))
    assert smoothed < 0.025 < plain


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma2", "phi3", "gpt2"])
def test_the_int8_backward_pass_leaves_the_loss_alone(family):
    engine = fast(FAMILIES[family]().bfloat16(), "full", int8_backward="on")
    assert engine.copies and "int8 backward" in engine.description
    assert_matches_stock(engine, branching_rows(), 0.1, reference=copy.deepcopy(engine.model).float())
    losses = backward(engine, branching_rows(), 1)
    engine.copies = []
    assert torch.equal(backward(engine, branching_rows(), 1), losses)


def make_it_pay(monkeypatch):
    monkeypatch.setattr(speedups, "INT8_WIDTH", 32)
    monkeypatch.setattr(speedups, "int8_pays", lambda device: True)
    return tiny_model(num_hidden_layers=4, initializer_range=0.3)


def opened(monkeypatch, dtype=torch.bfloat16, **arguments):
    model = add_adapters(make_it_pay(monkeypatch).to(dtype))
    return select.open_engine(model, EngineOptions(), longest=64, **arguments).options.int8_backward


def test_it_is_the_default_only_where_it_pays_fits_and_is_as_accurate_as_stock(monkeypatch):
    assert opened(monkeypatch) == opened(monkeypatch, torch.float32, exact=False) == "on"
    assert opened(monkeypatch, tokens=100) == opened(monkeypatch, torch.float32) == "off"
    with monkeypatch.context() as patch:
        patch.setattr(speedups, "spare_memory", lambda *_: 100)
        assert opened(patch) == "off"
    exact = int8._int_mm
    monkeypatch.setattr(int8, "_int_mm", lambda left, right: exact(left // 16 * 16, right))
    assert opened(monkeypatch) == opened(monkeypatch, torch.float32, exact=False) == "off"


def test_float32_stays_exact_if_it_is_asked_for(monkeypatch, tiny_folder, tmp_path):
    def used(model, **options):
        run = finetune(
            model=model, **options, max_steps=1, eval_fraction=0, output=tmp_path / "run", overwrite=True, quiet=True
        )
        return read_run(run.output).settings["int8_backward"]

    (model := make_it_pay(monkeypatch)).save_pretrained(folder := tmp_path / "model")
    (tokenizer := AutoTokenizer.from_pretrained(tiny_folder)).save_pretrained(folder)
    monkeypatch.setitem(speedups.INT8_TOKENS, torch.float32, 0)
    monkeypatch.setattr("lora_ffn.model.load.has_bfloat16", lambda device: False)
    assert used(folder) == "on"
    study = compare(
        model=folder, strategies="gate_up", seeds=0, max_steps=1, samples=0, output=tmp_path / "study", quiet=True
    )
    assert read_run(study.recommended.folder).settings["int8_backward"] == "off", "its command names float32"
    assert used(folder, dtype="float32") == used(model, tokenizer=tokenizer) == "off"


@pytest.mark.parametrize("training", [True, False])
def test_the_probe_allows_for_the_rounding_of_an_int8_base_in_float32(training):
    """Products that are summed in another order round some inputs the other way, and later layers then do too."""
    base = tiny_model(num_hidden_layers=8, hidden_size=256, intermediate_size=512, initializer_range=0.1)
    quantize_int8(base, CPU)
    assert select.open_engine(add_adapters(base), training=training).name == "fast"


def test_the_copy_is_given_up_first_when_memory_runs_out(caplog):
    engine = fast(tiny_model().bfloat16(), int8_backward="on")

    def poll():
        if engine.copies:
            raise torch.OutOfMemoryError

    engine.poll = poll
    assert backward(engine, branching_rows(), 1).isfinite().all()
    assert engine.options.int8_backward == "off" and not engine.shortage.lasts
    assert "without the int8 copy" in caplog.text


def routed_by_token(model):
    """Rounding can tip a close choice of experts, and their gradients then jump. Here it only moves the weights."""
    ids = []

    def route(router, inputs, outputs):
        experts = (ids[-1].reshape(-1, 1) + torch.arange(router.top_k)) % router.num_experts
        return outputs[0], outputs[0].gather(1, experts).softmax(1), experts

    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: ids.append(inputs[0]))
    for module in model.modules():
        if type(module).__name__.endswith("Router"):
            module.register_forward_hook(route)
    return model


@pytest.mark.parametrize("family", ["llama", "qwen2", "phi3", "gpt2", "lfm2", *MIXTURES])
def test_an_int8_base_has_no_other_copy_and_trains_like_the_dense_one(family):
    dense, base = (routed_by_token(FAMILIES[family]()) for _ in range(2))
    quantize_int8(base, CPU)
    layers = [base.get_submodule(matrix.path) for matrix in find_layout(base).matrices if not matrix.experts]
    assert all(isinstance(layer, Int8Linear) and all(p.ndim == 1 for p in layer.parameters()) for layer in layers)
    assert count_parameters(base) == count_parameters(dense)
    engine = fast(base, "full")
    reference = randomize_adapters(add_adapters(dense, "full", rank=4)).eval()
    reference.load_state_dict({n: p for n, p in engine.model.named_parameters() if p.requires_grad}, strict=False)
    assert_matches_stock(engine, branching_rows(), 0.1, reference=reference)


def test_without_int8_instructions_the_matrices_are_unpacked(tiny_folder, monkeypatch):
    engine = fast(load_base_model(ModelOptions(model=tiny_folder, quantize="int8", dtype="float32"), CPU))
    expected = summed_losses(engine, branching_rows())
    monkeypatch.setattr(frozen, "has_int8", lambda device: False)
    monkeypatch.setattr(int8, "_int_mm", None)
    torch.testing.assert_close(backward(engine, branching_rows(), 1), expected, rtol=0.01, atol=0)


def test_a_run_on_an_int8_base_serves_on_the_unquantised_one(tiny_folder, tmp_path):
    run = str(tmp_path / "run")
    result = finetune(model=tiny_folder, quantize="int8", max_steps=10, output=run, quiet=True, samples=1)
    assert result.eval_loss < result.eval_loss_before - 0.1
    kinds = ("int8", None, "none")
    scores = [evaluate(run, metrics=["loss"], quantize=kind).scores.tallies["loss"].value for kind in kinds]
    assert scores[0] != scores[1] == scores[2] and scores == pytest.approx([result.eval_loss] * 3, rel=0.01)


def test_a_16_bit_checkpoint_is_widened_a_layer_at_a_time_to_the_same_weights(tmp_path, monkeypatch):
    FAMILIES["llama"]().bfloat16().save_pretrained(tmp_path)
    options = ModelOptions(model=str(tmp_path), dtype="float32")
    expected, widest = load_base_model(options, CPU), []
    quantize_int8(expected, CPU)

    def quantize(model, *arguments):
        widest.append(max(parameter.itemsize for parameter in model.parameters()))
        quantize_int8(model, *arguments)

    monkeypatch.setattr("lora_ffn.loading.base.quantize_int8", quantize)
    found = load_base_model(options.replace(quantize="int8"), CPU)
    assert widest == [2]
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=0)
