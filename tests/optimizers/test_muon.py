import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import PeftModel
from transformers import AutoModelForCausalLM, LlamaConfig

from lora_ffn import LoraFfnError, TrainConfig, add_adapters, lora_pairs, open_engine, supervised
from lora_ffn.config.engine import EngineOptions
from lora_ffn.optimizers import muon
from lora_ffn.optimizers.calibration import calibrate
from lora_ffn.optimizers.muon import Muon, polar
from lora_ffn.optimizers.whitening import DAMPING, Whitening
from lora_ffn.runs import read_run
from lora_ffn.training.drift import PASSAGES
from tests.engine.oracle import branching_rows, reply
from tests.families import FAMILIES
from tests.tiny import randomize_adapters, tiny_model, tiny_tokenizer
from tests.training.support import Crash, assert_identical, crash_at, sums

ROWS = branching_rows(prefix=4, count=6, length=30)


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def exact_polar(matrix):
    u, _, vt = torch.linalg.svd(matrix, full_matrices=False)
    return u @ vt


def calibrated(model, lr=1e-2):
    engine, optimizer = open_engine(model), Muon(lora_pairs(model), TrainConfig(lr=lr))
    optimizer.calibrate(engine, ROWS)
    return engine, optimizer


def losses(model, steps=4, **options):
    engine, optimizer = calibrated(model, **options)
    found = []
    for _ in range(steps):
        found.append(float(engine.backward(supervised([ROWS]))["loss"]))
        optimizer.step()
    return found


@given(rank=st.integers(1, 32), condition=st.floats(1, 100), size=st.sampled_from([1e-12, 1, 1e12]))
def test_the_polar_factor_is_the_svds(rank, condition, size):
    spread = torch.logspace(0, -1, rank, base=condition).diag()
    matrix = size * exact_polar(noise(rank, rank)) @ spread @ exact_polar(noise(rank, 80, seed=1))
    assert torch.linalg.matrix_norm(polar(matrix[None])[0] - exact_polar(matrix), 2) < 0.02


def test_a_gradient_of_low_rank_or_zero_gains_no_directions():
    matrix = noise(8, 2) @ noise(2, 50)
    singular = torch.linalg.svdvals(polar(torch.stack([matrix, 0 * matrix])))
    torch.testing.assert_close(singular, torch.tensor([[1.0] * 2 + [0] * 6, [0] * 8]), atol=0.02, rtol=0)


def test_whitening_evens_out_huge_directions_and_huge_channels():
    x = noise(4000, 48) + 5 * noise(4000, 2, seed=1) @ noise(2, 48, seed=2)
    x[:, 7] *= 30
    assert torch.linalg.cond(x.T @ x) > 10_000
    whitening = Whitening.of(x)
    p = whitening.weights(torch.eye(48))
    variances = torch.linalg.eigvalsh(p @ x.T @ x @ p.T / len(x))
    assert 1 - DAMPING < variances.max() <= 1.01 and variances.max() / variances.min() < 100
    torch.testing.assert_close(whitening.gradient(torch.eye(48)), p.T)


def test_a_huge_first_token_is_whitened_too_and_does_not_drown_the_others():
    x = noise(500, 256) * torch.linspace(1, 10, 256)
    usual = Whitening.of(x).gradient(x[1:]).norm(dim=1).mean().item()
    x[0, [3, 200]] = torch.tensor([6e4, 2e4])
    first = torch.stack([x[0], x[0] * torch.linspace(0.5, 2, 256)])  # of these rows, and of other text
    whitening = Whitening.of(x)
    assert whitening.gradient(first).norm(dim=1).max() < 3 * usual
    assert whitening.gradient(x[1:]).norm(dim=1).mean().item() == pytest.approx(usual, rel=0.05)


@pytest.mark.parametrize("count", [1, 10])
def test_tokens_that_are_huge_in_every_channel_do_not_drown_the_others(count):
    x, others = noise(500, 256), noise(100, 256, seed=1)
    usual = Whitening.of(x).gradient(others).norm().item()
    x[:count] *= 600
    assert Whitening.of(x).gradient(others).norm().item() == pytest.approx(usual, rel=0.2)


def test_two_steps_follow_the_stated_rule():
    model = randomize_adapters(add_adapters(tiny_model(), "down", rank=4, alpha=12, layers="0")).eval()
    [pair], outputs = lora_pairs(model).values(), []
    start = pair.a.clone()
    with pair.layer.register_forward_hook(lambda _, __, y: outputs.append(y[0])), torch.no_grad():
        model(input_ids=torch.tensor([ROWS[0].input_ids]))
    engine, optimizer = open_engine(model), Muon(lora_pairs(model), TrainConfig(lr=0.01))
    optimizer.calibrate(engine, ROWS[:1])
    assert torch.equal(pair.a, start), "a trained adapter is continued as it is"
    p = Whitening(*(optimizer.state[pair.a][name][0] for name in Whitening._fields)).weights(torch.eye(48))
    gain, momenta, variances = outputs[0].square().mean().sqrt(), [0, 0], 0
    for _ in range(2):
        engine.backward(supervised([ROWS]))
        momenta = [0.7 * m + w.grad for m, w in zip(momenta, (pair.a, pair.b), strict=True)]
        ma, mb = (w.grad + 0.7 * m for m, w in zip(momenta, (pair.a, pair.b), strict=True))
        squares = pair.b.grad.square().sum(1)
        variances = 0.95 * variances + squares / squares.mean()
        q = (variances / variances.mean() + 0.1).rsqrt().diag()
        db = q @ exact_polar(q @ mb)
        expected = -0.01 * 1.2 * 3 * 2 * exact_polar(ma @ p.T) @ p, -0.01 * 0.25 * 32**0.5 * gain * 2 * db / db.norm()
        before = pair.a.clone(), pair.b.clone()
        optimizer.step()
        for now, then, change in zip((pair.a, pair.b), before, expected, strict=True):
            assert (now - then - change).norm() < 0.02 * change.norm()


@given(
    inputs=st.sampled_from([1 / 64, 1, 32]), outputs=st.sampled_from([1 / 16, 1, 128]), alpha=st.sampled_from([2, 32])
)
def test_rescaling_a_layers_input_or_output_or_alpha_changes_nothing(inputs, outputs, alpha):
    rescaled = tiny_model()
    with torch.no_grad():
        for layer in rescaled.model.layers:
            layer.post_attention_layernorm.weight *= inputs
            layer.mlp.gate_proj.weight /= inputs
            layer.mlp.up_proj.weight *= outputs / inputs
            layer.mlp.down_proj.weight /= outputs
    torch.manual_seed(0)
    found = losses(add_adapters(rescaled, "full", rank=4, alpha=alpha), lr=0.24 / alpha)
    model = tiny_model()
    torch.manual_seed(0)
    assert found == pytest.approx(losses(add_adapters(model, "full", rank=4, alpha=8), lr=0.03), rel=1e-4)
    assert found[-1] < found[0] - 0.05


@pytest.mark.parametrize("family", ["phi3", "qwen2", "gpt2", "lfm2", "qwen3_moe"])
def test_every_layout_learns_and_every_factor_moves(family):
    model = add_adapters(FAMILIES[family](), "all_linear", rank=4)
    first, *_, last = losses(model)
    assert last < first - 0.05 and all(pair.b.any() for pair in lora_pairs(model).values())


def test_the_masked_half_of_a_fused_matrix_stays_zero():
    model = add_adapters(FAMILIES["phi3"](), "minimal", rank=4)
    losses(model)
    assert all(pair.b[:48].any() and not pair.b[48:].any() for pair in lora_pairs(model).values())


@pytest.mark.parametrize(("family", "strategy"), [("llama", "gate_up"), ("phi3", "gate_up"), ("phi3", "minimal")])
def test_each_half_of_a_fused_matrix_steps_as_far_as_a_matrix_of_its_own(family, strategy):
    model = add_adapters(FAMILIES[family](), strategy, rank=4, layers="0")
    engine, optimizer = calibrated(model)
    engine.backward(supervised([ROWS]))
    pair, *_ = lora_pairs(model).values()
    pair.b.grad[:48] *= 100
    optimizer.step()
    for half in pair.b.detach().split(48)[: 1 if strategy == "minimal" else 2]:
        step = half.square().mean().sqrt() / optimizer.state[pair.b]["gain"][0]
        assert float(step) == pytest.approx(0.25 * 1e-2, rel=0.02)


@pytest.mark.parametrize(("family", "adapter"), [("llama", {"dora": True}), ("mixtral", {})])
def test_what_the_rule_does_not_cover_takes_adamw(family, adapter):
    model = randomize_adapters(add_adapters(FAMILIES[family](), rank=4, **adapter))
    engine, optimizer = calibrated(model)
    engine.backward(supervised([ROWS]))
    others = [p for name, p in model.named_parameters() if p.requires_grad and ("magnitude" in name or not adapter)]
    twins = copy.deepcopy(others)
    for twin, parameter in zip(twins, others, strict=True):
        twin.grad = parameter.grad.clone()
    optimizer.step()
    torch.optim.AdamW(twins, 1e-3 if adapter else 1e-2, weight_decay=0).step()
    assert others
    torch.testing.assert_close(others, twins)


def test_at_the_8b_shape_the_state_is_smaller_than_adamws_and_no_value_is_read_back(monkeypatch):
    """A tensor on the meta device has no values to read."""
    with torch.device("meta"):
        model = add_adapters(AutoModelForCausalLM.from_config(LlamaConfig(intermediate_size=14336)), "gate_up")
        measured = Whitening.of(torch.empty(2048, 4096)), torch.empty(())
    monkeypatch.setattr(muon, "calibrate", lambda engine, layers, examples: iter([measured] * len(layers)))
    optimizer = Muon(lora_pairs(model), TrainConfig(lr=1e-3))
    optimizer.calibrate(None, [])
    optimizer.step()
    held = sum(value.nbytes for state in optimizer.state.values() for value in state.values())
    assert held < 2 * 4 * 32 * 2 * 16 * (4096 + 14336)


@pytest.mark.parametrize("changes", [{"dora": True}, {"quantize": "nf4"}, {"dtype": "float16"}], ids=str)
def test_a_run_learns_and_resumes_bit_for_bit(train, changes):
    changes = changes | {"lr": None, "max_steps": 6, "save_every": 2}
    whole = train("whole", **changes)
    with pytest.raises(Crash):
        train("broken", **changes, on_step=crash_at(3))
    assert_identical(train("broken", **changes, resume=True).output, whole.output)
    assert whole.eval_loss < whole.eval_loss_before


def test_the_defaults_follow_the_rows_and_adamw_keeps_its_own(train, tmp_path):
    def chosen(name, rows, **changes):
        with pytest.raises(Crash):
            train(
                name,
                **{"data": sums(rows), "eval_data": None, "lr": None, "batch_size": 16, "max_steps": None} | changes,
                on_step=crash_at(1),
            )
        record = read_run(tmp_path / name)
        return record.schedule["steps"], *(record.settings[key] for key in ("lr", "schedule", "eval_every"))

    assert chosen("few", 30, rank=16) == (40, 2.1e-3, "linear", None)  # twenty epochs
    assert chosen("more", 320, rank=64) == (54, 1.4e-2, "linear", 18)
    assert chosen("adamw", 320, optimizer="adamw") == (54, 5e-4, "cosine", None)
    assert chosen("plus", 30, rank=16, lora_plus=10) == (40, 2.1e-4, "linear", None)
    for strategy, lr in {"minimal": 9.9e-3, "full": 5.7e-3, "all_linear": 3.7e-3}.items():  # 1, 3 and 7 matrices
        assert chosen(strategy, 320, rank=16, strategy=strategy)[1] == lr
    assert chosen("upper", 320, rank=16, layers="1")[1] == 7e-3
    with pytest.raises(LoraFfnError, match="needs --eval-every"):
        chosen("patient", 320, patience=3)


def test_the_drift_is_the_divergence_of_stock_peft_from_its_base(train):
    result, tokenizer = train(max_steps=3, lr=0.02), tiny_tokenizer()
    rows = [tokenizer(passage).input_ids for passage in PASSAGES]
    ids = torch.tensor([row[: min(map(len, rows))] for row in rows])
    base, tuned = (
        torch.distributions.Categorical(logits=model(input_ids=ids).logits.detach())
        for model in (tiny_model(), PeftModel.from_pretrained(tiny_model(), result.output))
    )
    assert result.drift == pytest.approx(float(torch.distributions.kl_divergence(base, tuned).mean()), rel=1e-3)
    assert result.drift > 1e-3


def test_matrices_that_no_token_reaches_get_a_whitening_of_their_own_width():
    """As experts that are separate modules can be."""
    layers = [torch.nn.Linear(width, 4) for width in range(8, 40)]
    measured = calibrate(open_engine(add_adapters(tiny_model(), rank=4)), layers, ROWS[:1])
    assert [(whitening.channels.shape[1], gain) for whitening, gain in measured] == [(w, 1) for w in range(8, 40)]


def test_calibration_is_the_same_in_any_passes_and_passes_over_a_long_shared_prompt():
    rows, found = [reply([7, 8] * 150, example.input_ids[4:]) for example in ROWS], []
    for options in [{}, {"micro_batch_tokens": 100}, {"engine": "plain"}]:
        model, lengths = add_adapters(tiny_model(), "full", rank=4), []
        engine = open_engine(model, EngineOptions(**options))
        model.get_input_embeddings().register_forward_hook(lambda _, ids, __, to=lengths: to.append(ids[0].numel()))
        Muon(lora_pairs(model), TrainConfig(lr=1e-2)).calibrate(engine, rows)
        found.append([pair.a for pair in lora_pairs(model).values()])
        assert sum(lengths) < 100 * len(rows)
    torch.testing.assert_close(found[1:], [found[0]] * 2, rtol=1e-3, atol=1e-4)


def test_a_matrix_of_zeros_still_learns():
    model = tiny_model()
    for layer in model.model.layers:
        layer.mlp.down_proj.weight.data.zero_()
    first, *_, last = losses(add_adapters(model, "full", rank=4))
    assert last < first - 0.05


def test_a_callers_lower_precision_for_products_does_not_reach_the_polar_factor():
    matrix = noise(1, 16, 1) @ noise(1, 1, 512)
    with torch.autocast("cpu", torch.bfloat16):
        assert float(polar(matrix).norm()) == pytest.approx(1, abs=0.01)
