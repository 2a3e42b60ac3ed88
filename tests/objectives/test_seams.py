"""A new objective and a new optimizer, written from public names alone."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model_state_dict

import lora_ffn
from lora_ffn.config.engine import EngineOptions
from tests.engine.oracle import branching_rows, fast, forests, reply
from tests.tiny import randomize_adapters, tiny_model, tiny_tokenizer
from tests.training.support import (
    Crash,
    adapter_of,
    assert_close,
    assert_identical,
    crash_at,
    distance,
    sums,
    two_ranks,
)


def ranking(rows, policy):
    """Each row should gain more over the base than the row after it."""
    pairs = [[first[0], second[0]] for first, second in zip(rows, [*rows[1:], rows[0]], strict=True)]
    base = policy.logprobs([example for pair in pairs for example in pair], adapter=None)

    def loss(index, logprobs):
        gains = [(own - before).sum() for own, before in zip(logprobs, base[2 * index :], strict=False)]
        return {"loss": torch.nn.functional.softplus(gains[1] - 2 * gains[0]), "gain": gains[0]}

    return lora_ffn.Batch(pairs, loss, count=len(pairs))


class ScaledMomentum(torch.optim.Optimizer):
    """Steps that do not depend on alpha, with state that is a tensor and state that is not."""

    def __init__(self, pairs, options):
        groups = [{"params": [pair.a, pair.b], "lr_multiple": 1 / pair.scale} for pair in pairs.values()]
        super().__init__(groups, {"lr": options.lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                state = self.state[parameter]
                state["count"] = state.get("count", 0) + 1
                state["sum"] = state.get("sum", 0) + parameter.grad
                parameter -= group["lr"] * state["sum"] / state["count"]


def stock_logprobs(model, example):
    ids, labels = torch.tensor([example.input_ids, example.labels])
    logprobs = model(input_ids=ids[None]).logits[0, :-1].log_softmax(-1)
    return logprobs.gather(1, ids[1:, None])[labels[1:] >= 0, 0]


def stock_ranking(model, examples):
    with torch.no_grad(), model.disable_adapter():
        base = [stock_logprobs(model, example).sum() for example in examples]
    gains = torch.stack([stock_logprobs(model, example).sum() for example in examples]) - torch.stack(base)
    return torch.nn.functional.softplus(gains.roll(-1) - 2 * gains).mean()


def assert_stock_gradients(engine, examples):
    expected = stock_ranking(engine.model, examples)
    gradients = torch.autograd.grad(expected, engine.trainable)
    batch = ranking([[example] for example in examples], engine)
    for metrics in (engine.backward(batch), batch.evaluate(engine)):
        assert float(metrics["loss"]) == pytest.approx(expected.item(), rel=1e-4)
    norm = torch.nn.utils.get_total_norm
    assert norm([p.grad - g for p, g in zip(engine.trainable, gradients, strict=True)]) <= 1e-4 * norm(gradients)


@pytest.fixture(scope="module")
def engine():
    return fast(strategy="full")


@given(rows=forests(), tokens=st.integers(1, 64))
def test_a_new_objective_gets_stock_gradients_on_any_tree_and_split(engine, rows, tokens):
    engine.options = engine.options.replace(micro_batch_tokens=tokens)
    assert_stock_gradients(engine, rows)


@pytest.mark.parametrize("name", ["fast", "plain"])
def test_a_new_objective_gets_stock_gradients_under_a_soft_cap(name):
    model = tiny_model("gemma2", head_dim=8, final_logit_softcapping=2.0, attn_implementation="eager")
    model = randomize_adapters(lora_ffn.add_adapters(model)).eval()
    assert_stock_gradients(lora_ffn.open_engine(model, EngineOptions(engine=name)), branching_rows())


def test_a_group_that_fits_is_computed_in_one_pass():
    engine, passes = fast(micro_batch_tokens=16), []
    engine.model.get_input_embeddings().register_forward_hook(lambda _, ids, out: passes.append({*ids[0][0].tolist()}))
    groups = [[reply([first] * 5, [9]), reply([second] * 5, [9])] for first, second in [(3, 6), (4, 5)]]
    engine.backward(lora_ffn.Batch(groups, lambda _, logprobs: {"loss": sum(logprobs).sum()}, 1))
    assert passes == [{3, 6}, {4, 5}]


def test_a_group_over_several_passes_sees_the_same_dropout_in_each():
    engine, seen = fast(adapter={"dropout": 0.5}, micro_batch_tokens=4), []

    def loss(_, logprobs):
        seen.append(torch.cat(logprobs).detach())
        return {"loss": torch.cat(logprobs).sum()}

    engine.backward(lora_ffn.Batch([[reply([3] * 5, [9]), reply([4] * 5, [9])]], loss, 1))
    torch.testing.assert_close(*seen)


def test_another_adapter_is_scored_and_the_model_is_left_as_it_was():
    engine, [example] = fast(), branching_rows()[:1]
    engine.model.add_adapter("other", LoraConfig(target_modules=["down_proj"], init_lora_weights=False))
    trainable = [p.requires_grad for p in engine.model.parameters()]
    other = copy.deepcopy(engine.model)
    other.set_adapter("other")
    torch.testing.assert_close(engine.logprobs([example], adapter="other"), [stock_logprobs(other, example)])
    torch.testing.assert_close(engine.logprobs([example]), [stock_logprobs(engine.model, example)])
    assert [p.requires_grad for p in engine.model.parameters()] == trainable
    with pytest.raises(lora_ffn.LoraFfnError, match='no adapter "missing"'):
        engine.logprobs([example], adapter="missing")


def own_rules(options):
    options |= {"objective": ranking, "make_optimizer": ScaledMomentum}


def test_a_run_with_both_equals_stock_peft_and_resumes_and_splits_across_ranks(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    model = randomize_adapters(lora_ffn.add_adapters(tiny_model(), rank=4))
    model.save_pretrained(tmp_path / "start")
    plain = {"model": tiny_folder, "data": sums(9), "init_adapter": tmp_path / "start", "dtype": "float32", "lr": 0.05}
    plain |= {"batch_size": 3, "epochs": 1, "shuffle": False, "schedule": "constant", "max_grad_norm": 0}
    plain |= {"eval_fraction": 0, "save_every": 1, "quiet": True}
    own_rules(options := dict(plain))
    result = lora_ffn.finetune(**options, output=tmp_path / "whole")

    rows = lora_ffn.tokenize(sums(9), tiny_tokenizer(), eval_fraction=0).train
    optimizer = ScaledMomentum(lora_ffn.lora_pairs(model), lora_ffn.TrainConfig(lr=0.05 / 8))
    for step, start in zip(result.steps, (0, 3, 6), strict=True):
        loss = stock_ranking(model, [rows[i][0] for i in range(start, start + 3)])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        assert step.loss == pytest.approx(loss.item(), rel=1e-4) and "gain" in step.metrics
    assert distance(adapter_of(result.output), get_peft_model_state_dict(model)) < 1e-4

    with pytest.raises(Crash):
        lora_ffn.finetune(**options, output=tmp_path / "broken", on_step=crash_at(2))
    with pytest.raises(lora_ffn.LoraFfnError, match="objective was 'ranking'"):
        lora_ffn.finetune(**plain, output=tmp_path / "broken", resume=True)
    assert_identical(lora_ffn.finetune(**options, output=tmp_path / "broken", resume=True).output, result.output)

    assert two_ranks(plain | {"output": tmp_path / "ranks"}, tmp_path, own_rules)[0] == [0, 0]
    assert_close(tmp_path / "ranks", result.output)


def test_a_loss_may_ignore_a_whole_pass():
    engine, [first, second] = fast(micro_batch_tokens=4), branching_rows()[:2]
    expected = torch.autograd.grad(stock_logprobs(engine.model, first).sum(), engine.trainable)
    engine.backward(lora_ffn.Batch([[first, second]], lambda _, logprobs: {"loss": logprobs[0].sum()}, 1))
    torch.testing.assert_close([p.grad for p in engine.trainable], list(expected), rtol=1e-3, atol=1e-4)
