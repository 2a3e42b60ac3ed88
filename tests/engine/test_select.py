import pytest
import torch

from lora_ffn import LoraFfnError, add_adapters
from lora_ffn.config.engine import EngineOptions
from lora_ffn.engine import probe
from lora_ffn.engine.kernels.projection import Projection
from lora_ffn.engine.select import open_engine
from tests.engine.oracle import assert_matches_stock, backward, branching_rows, reply
from tests.tiny import randomize_adapters, tiny_model


def engine_for(model=None, **options):
    model = randomize_adapters(add_adapters(model or tiny_model(), "full", rank=4)).eval()
    return open_engine(model, EngineOptions(**options), longest=64)


def with_unusual_head():
    model = tiny_model()
    model.lm_head.register_forward_hook(lambda module, inputs, logits: logits.abs())
    return model


def test_auto_falls_back_to_the_plain_engine_in_one_line(caplog):
    engine = engine_for(with_unusual_head())
    assert engine.options.engine == "plain"
    [notice] = caplog.messages
    assert "plain engine" in notice and "\n" not in notice
    assert_matches_stock(engine, branching_rows())


def test_fast_fails_rather_than_train_something_else():
    with pytest.raises(LoraFfnError, match="--engine plain"):
        engine_for(with_unusual_head(), engine="fast")


def test_the_probe_and_a_step_leave_no_trace():
    model = add_adapters(tiny_model(), "gate_up").eval()
    weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    attributes = [dict(vars(module)) for module in [*model.modules(), model.config]]
    random_state = torch.get_rng_state()
    engine = open_engine(model, EngineOptions(), longest=64)
    assert engine.name == "fast"
    assert all(parameter.grad is None for parameter in model.parameters())
    backward(engine, branching_rows(), 1.0)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert [vars(module) for module in [*model.modules(), model.config]] == attributes
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["fast", "plain"])
def test_activation_checkpointing_recomputes_and_gives_the_same_gradients(name):
    engine, calls = engine_for(engine=name, activation_checkpointing="on"), []
    assert_matches_stock(engine, branching_rows())
    engine.layout.layers[0].self_attn.register_forward_pre_hook(lambda *_: calls.append(1))
    backward(engine, branching_rows()[:1], 1.0)
    assert len(calls) == 2


def fail_above(engine, tokens, error=torch.OutOfMemoryError):
    def hook(module, inputs):
        if engine.model.training and inputs[0].shape[1] > tokens:
            raise error

    return engine.layout.layers[1].register_forward_pre_hook(hook)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError(), RuntimeError("MPS backend out of memory (MPS allocated)")])
def test_out_of_memory_repeats_the_step_in_smaller_passes(caplog, error):
    engine = engine_for()
    fail_above(engine, 40, error)
    assert_matches_stock(engine, branching_rows())
    assert "Out of memory. Repeating the step with micro-batches of" in caplog.text


def passes_of(engine, rows):
    """The tokens of each pass that reached the last layer, with those that it recomputed."""
    sizes, attention = [], engine.layout.layers[-1].self_attn
    with attention.q_proj.register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].shape[1])):
        backward(engine, rows, 1.0)
    return sizes


def test_the_pass_size_recovers_after_a_shortage():
    engine, rows = engine_for(), branching_rows()
    [whole] = passes_of(engine, rows)
    with fail_above(engine, 40):
        assert max(passes_of(engine, rows)) <= 40
    assert passes_of(engine, rows) == [whole]


def test_a_lasting_shortage_is_tried_ever_more_seldom(caplog):
    engine = engine_for()
    fail_above(engine, 60)
    for _ in range(31):
        backward(engine, branching_rows(), 1.0)
    assert caplog.messages.count(caplog.messages[0]) == 5  # at steps 1, 2, 4, 8 and 16


def test_only_the_pass_of_a_long_row_is_checkpointed():
    engine = engine_for(checkpoint_above=50)
    rows = [reply([3], [4] * 20), reply([5], [6] * 80), reply([7], [8] * 10)]
    assert sorted(passes_of(engine, rows)) == [30, 80, 80]
    assert_matches_stock(engine, rows)


def test_a_row_that_cannot_fit_is_a_clear_error():
    engine = engine_for()
    fail_above(engine, 10)
    with pytest.raises(LoraFfnError, match="--max-length"):
        backward(engine, branching_rows(), 1.0)


def test_a_rank_without_rows_gets_zero_gradients():
    engine = engine_for()
    backward(engine, branching_rows(), 1.0)
    assert len(backward(engine, [], 1.0)) == 0
    assert not any(parameter.grad.any() for parameter in engine.trainable)


@pytest.mark.parametrize("name", ["fast", "plain"])
@pytest.mark.parametrize("setting", [torch.no_grad, lambda: torch.autocast("cpu", torch.bfloat16)])
def test_the_callers_autocast_and_no_grad_change_nothing(name, setting):
    rows, outside = branching_rows(), engine_for(engine=name)
    with setting():
        inside = engine_for(engine=name)
        losses = backward(inside, rows, 1.0)
    assert torch.equal(losses, backward(outside, rows, 1.0))
    assert all(torch.equal(a.grad, b.grad) for a, b in zip(inside.trainable, outside.trainable, strict=True))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_model_with_its_own_checkpointing_gets_the_same_gradients(reentrant):
    model = tiny_model()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_matches_stock(engine_for(model), branching_rows())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_probe_sees_a_gradient_that_is_a_fifth_too_small(monkeypatch, caplog, dtype):
    backward = Projection.backward
    monkeypatch.setattr(Projection, "backward", lambda self, dy, *rest: backward(self, 0.8 * dy, *rest))
    monkeypatch.setattr(probe, "project", lambda module, x: type(module).forward(module, x))
    assert engine_for(tiny_model(num_hidden_layers=1).to(dtype)).name == "plain"
    assert "its gradient is" in caplog.text


def test_the_probe_runs_in_training_mode():
    model = tiny_model()
    norm = model.model.layers[0].input_layernorm
    norm.forward = lambda x: type(norm).forward(norm, x) * (1 + norm.training)  # which the fast norm would lose
    assert engine_for(model).name == "plain"
