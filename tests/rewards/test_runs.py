"""Whole runs, and the faults that other GRPO trainers have had."""

import json
import math
import os
import signal

import pytest
import torch

from lora_ffn import LoraFfnError, finetune
from lora_ffn.engine.base import Engine
from lora_ffn.objectives import grpo
from lora_ffn.training.checkpoints import read_checkpoint, saved_steps
from lora_ffn.training.loop import Diverged
from lora_ffn.training.stopping import Interrupted
from tests.rewards.support import EOS, apt_to_stop, letters, rollouts_of
from tests.tiny import CHATML, tiny_model, tiny_tokenizer
from tests.training.support import (
    adapter_of,
    assert_identical,
    distance,
    log_of,
    start,
    train_in_child,
    two_ranks,
    wait,
)


@pytest.fixture(scope="module")
def unbroken(options, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ACCELERATE_USE_CPU", "true")
        return finetune(**options, output=tmp_path_factory.mktemp("unbroken"), quiet=True).output


@pytest.fixture
def batches(monkeypatch):
    """Each step's batch, with its examples' log-probabilities before the update."""
    seen, backward = [], Engine.backward

    def recording(engine, batch, *rest):
        examples = [example for group in batch.groups for example in group]
        seen.append((examples, engine.logprobs(examples)))
        return backward(engine, batch, *rest)

    monkeypatch.setattr(Engine, "backward", recording)
    return seen


def test_a_run_learns_and_leads_with_the_reward(train, capsys):
    result = train(max_steps=16, generations=32, lr=0.02, quiet=False, samples=1)
    assert result.held_out["reward"] > result.held_out_before["reward"] + 0.3
    shown = capsys.readouterr().out
    assert "step 1/16  reward 0." in shown and "Held-out   reward 0." in shown and "loss" not in shown
    assert "Prompt     Say 7" in shown and "Expected" not in shown
    card = (result.output / "README.md").read_text()
    assert "Held-out reward" in card and "loss" not in card


def test_the_log_and_the_rollouts_describe_each_step(unbroken):
    log = [json.loads(line) for line in (unbroken / "metrics.jsonl").read_text().splitlines()]
    assert [line["completion_tokens"] / line["completion_length"] for line in log] == pytest.approx([12, 12, 4, 12])
    assert all(line["reward"] == line["reward/letters"] and line["tokens"] > line["completion_tokens"] for line in log)
    assert log[0]["entropy"] == pytest.approx(math.log(264), rel=0.1)
    only_group = [line for line in rollouts_of(unbroken) if line["step"] == 3]
    rewards = torch.tensor(letters([line["completion"] for line in only_group]))
    assert [line["reward"] for line in only_group] == pytest.approx(rewards.tolist())
    assert (log[2]["reward"], log[2]["reward_std"]) == pytest.approx(
        (float(rewards.mean()), float(rewards.std(correction=0)))
    )
    assert [line["step"] for line in rollouts_of(unbroken)] == sorted([1, 2, 3, 4] * 4)


@pytest.mark.parametrize(
    ("length", "steps"), [({"batch_size": 7, "max_steps": 1000}, 12), ({"max_steps": 2}, 2), ({"epochs": 1}, 3)]
)
def test_a_run_in_which_no_group_differs_stops_and_says_what_to_try(train, tmp_path, batches, length, steps):
    with pytest.raises(LoraFfnError, match=f"after step {steps}: .* never differed.*cut off.*--init-adapter"):
        train(reward=lambda level: level, max_new_tokens=1, **length)
    assert not any(examples for examples, _ in batches)
    assert rollouts_of(tmp_path / "run")[-1]["step"] == steps


def test_equal_groups_cost_no_pass_and_a_step_of_them_changes_nothing(train, batches):
    def reward(completion_ids, level, trainer_state):
        return [
            sum(ids) * (own == 1 and not trainer_state.global_step)
            for ids, own in zip(completion_ids, level, strict=True)
        ]

    result = train(reward=reward, shuffle=False, save_every=1, keep_checkpoints=4, keep="last")
    assert [len(examples) for examples, _ in batches] == [4, 0, 0, 0]
    assert [step.metrics["equal_groups"] for step in result.steps] == pytest.approx([2 / 3, 1, 1, 1])
    after_first = read_checkpoint(result.output / "checkpoints/step-1").adapter
    assert any(value.any() for name, value in after_first.items() if "lora_B" in name)
    torch.testing.assert_close(adapter_of(result.output), after_first, rtol=0, atol=0)


def test_replies_that_are_cut_off_are_counted_and_warned_of(train, caplog):
    assert train(**apt_to_stop(), max_new_tokens=60).steps[0].metrics["cut_off"] == 0
    assert "cut off" not in caplog.text
    assert train("short").steps[0].metrics["cut_off"] > 0.8
    assert caplog.text.count("were cut off at --max-new-tokens 6") == 1


@pytest.mark.parametrize("changes", [{"temperature": 0.6}, {"quantize": "nf4"}], ids=["cooled", "nf4"])
def test_the_samplers_logprobs_are_the_trainers_at_every_step(train, batches, monkeypatch, changes):
    sampled, finish = [], grpo.finish
    monkeypatch.setattr(grpo, "finish", lambda sampler, own: sampled.append(own) or finish(sampler, own))
    result = train(beta=0.01, lr=0.05, eval_data=None, eval_fraction=0, **changes)
    assert result.steps[-1].metrics["kl"] > 0.01, "stale weights would show"
    for completions, (_, logprobs) in zip(sampled, batches, strict=True):
        torch.testing.assert_close(
            [own.logprobs for own in completions], [x.tolist() for x in logprobs], atol=1e-4, rtol=0
        )


def test_every_stop_token_ends_a_reply_and_is_trained(train, batches):
    given = apt_to_stop(stops=(0, EOS))
    given["tokenizer"].chat_template = CHATML.replace("<|im_end|>", "<|pad|>")
    train(**given, beta=0.1, max_new_tokens=60, max_steps=2)
    replies = [[label for label in example.labels if label >= 0] for examples, _ in batches for example in examples]
    assert {reply[-1] for reply in replies} == {0, EOS}
    assert not any({0, EOS} & set(reply[:-1]) for reply in replies)


def test_a_collapse_is_an_error_and_the_last_checkpoint_stays(train, tmp_path):
    model = tiny_model()

    def collapse(step):
        if step.step == 2:
            model.model.norm.weight.data[0] = math.nan

    with pytest.raises(Diverged, match="at step 3"):
        train(model=model, tokenizer=tiny_tokenizer(), on_step=collapse, save_every=1)
    assert saved_steps(tmp_path / "run") == [1, 2]
    assert all(x.isfinite().all() for x in read_checkpoint(tmp_path / "run/checkpoints/step-2").adapter.values())


def test_a_models_own_dropout_is_off_as_it_is_in_sampling(train):
    [step] = train(model=tiny_model(attention_dropout=0.5), tokenizer=tiny_tokenizer(), beta=0.1, max_steps=1).steps
    assert step.metrics["kl"] == pytest.approx(0, abs=1e-6)


def test_the_starting_adapter_is_the_reference(train, unbroken):
    steps = train(init_adapter=unbroken, beta=0.1, lr=0.02).steps
    assert steps[0].metrics["kl"] == pytest.approx(0, abs=1e-6) and steps[-1].metrics["kl"] > 1e-3


def kill_after_step_3(options):
    options["on_step"] = lambda step: step.step == 3 and os.kill(os.getpid(), signal.SIGKILL)


def test_a_killed_run_resumes_bit_for_bit(options, train, unbroken, tmp_path):
    killed = start(train_in_child, options | {"output": tmp_path / "run", "save_every": 2}, prepare=kill_after_step_3)
    assert wait(killed) == [-signal.SIGKILL] and saved_steps(tmp_path / "run") == [2]
    assert_identical(train(resume=True).output, unbroken)
    assert rollouts_of(tmp_path / "run") == rollouts_of(unbroken)
    assert rollouts_of(train("other", seed=1).output) != rollouts_of(unbroken)


def test_a_signal_while_sampling_saves_the_step_before(train, unbroken):
    model, done = tiny_model(), []
    hook = model.lm_head.register_forward_hook(
        lambda *_: signal.raise_signal(signal.SIGINT) if len(done) == 2 else None
    )
    with pytest.raises(Interrupted, match="Step 2 is saved"):
        train(model=model, tokenizer=tiny_tokenizer(), on_step=done.append)
    hook.remove()
    assert_identical(train(model=model, tokenizer=tiny_tokenizer(), resume=True).output, unbroken)


def failing_at_step_3(options):
    reward = options["reward"]

    def letters(completions, trainer_state, **_):
        if trainer_state.global_step == 2:
            raise KeyError("oops")
        return reward(completions)

    options["reward"] = letters
    return options


def test_a_reward_that_fails_loses_no_step(options, train, unbroken):
    with pytest.raises(LoraFfnError, match=r"letters failed on row \d .*KeyError.*Step 2 is saved"):
        train(**failing_at_step_3(dict(options)))
    assert_identical(train(resume=True).output, unbroken)


def test_two_ranks_give_the_one_process_run(options, unbroken, tmp_path):
    assert two_ranks(options | {"output": tmp_path / "run"}, tmp_path) == ([0, 0], ["", ""])
    for line, expected in zip(log_of(tmp_path / "run"), log_of(unbroken), strict=True):
        assert line == pytest.approx(expected, rel=1e-4, abs=1e-6)  # a loss of zero has no relative error
    assert distance(adapter_of(tmp_path / "run"), adapter_of(unbroken)) < 1e-4


def test_a_reward_that_fails_on_one_rank_stops_both(options, tmp_path):
    """Step 3 has one prompt, so only one rank calls the reward."""
    codes, errors = two_ranks(options | {"output": tmp_path / "run"}, tmp_path, failing_at_step_3)
    assert codes == [1, 1] and all("KeyError" in error and "Step 2 is saved" in error for error in errors)


def test_a_run_folder_never_runs_its_reward(train, tmp_path):
    (file := tmp_path / "mine.py").write_text(
        "from pathlib import Path\nPath(__file__).with_name('ran').touch()\n"
        "def total(completion_ids): return [sum(ids) for ids in completion_ids]\n"
    )
    train(reward=f"{file}:total", max_steps=1)
    (tmp_path / "ran").unlink()
    with pytest.raises(LoraFfnError, match="never taken from a run folder"):
        train(reward=None, max_steps=1, resume=True)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"reward": None, "objective": "grpo"}, "Pass --reward"),
        ({"objective": "sft", "data": [{"prompt": "a", "completion": "b"}], "eval_data": None}, "for --objective grpo"),
        ({"generations": 1}, "--generations cannot be"),
        ({"temperature": 0}, "--temperature cannot be"),
        ({"reward": "exact_match"}, r'needs an answer in every row, and row 1 \("Say 0"\)'),
        ({"reward": lambda completions, levels: []}, 'takes "levels".*Did you mean "level"'),
    ],
)
def test_what_cannot_work_is_refused_before_any_step(train, tmp_path, changes, message):
    with pytest.raises(LoraFfnError, match=message):
        train(**changes)
    assert not (tmp_path / "run/run.json").exists()
