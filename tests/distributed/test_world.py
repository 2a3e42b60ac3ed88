"""Two real processes, over gloo. The rows come in steps of 4, 4 and 1, so one rank has nothing in every third step."""

import os
import signal
from types import SimpleNamespace

import pytest
from torch.distributed.tensor import DTensor

from lora_ffn import LoraFfnError
from lora_ffn.training.checkpoints import saved_steps
from lora_ffn.training.loop import Trainer
from tests.training.support import assert_close, sums, two_ranks


def at_step(number, rank, action):
    step = Trainer.step

    def step_after_action(trainer):
        if (len(trainer.log) + 1, trainer.world.rank) == (number, rank):
            action(trainer)
        return step(trainer)

    Trainer.step = step_after_action


def check_sharding(options):
    def check(trainer):
        projection = trainer.model.base_model.model.model.layers[0].mlp.down_proj.weight
        assert isinstance(projection, DTensor) == ("ACCELERATE_USE_FSDP" in os.environ)
        assert projection.numel() == 32 * 48
        assert not isinstance(projection, DTensor) or projection.to_local().numel() == 16 * 48

    at_step(2, 1, check)


FSDP = {"ACCELERATE_USE_FSDP": "true"}


@pytest.mark.parametrize(
    ("changes", "environment"),
    [
        ({}, {}),
        ({"micro_batch_tokens": 40}, FSDP),
        pytest.param({"engine": "plain", "activation_checkpointing": "on"}, FSDP, marks=pytest.mark.slow),
        pytest.param({"activation_checkpointing": "on"}, FSDP, marks=pytest.mark.slow),
    ],
    ids=["replicated", "sharded", "sharded, plain, recomputed", "sharded, recomputed"],
)
def test_two_ranks_give_the_one_process_run(options, unbroken, tmp_path, changes, environment):
    options = options | changes | {"output": tmp_path / "run", "engine": changes.get("engine", "fast")}
    assert two_ranks(options, tmp_path, check_sharding, **environment) == ([0, 0], ["", ""])
    assert_close(tmp_path / "run", unbroken)


def terminate_rank_1(options):
    at_step(5, 1, lambda _: signal.raise_signal(signal.SIGTERM))


@pytest.mark.parametrize("shard", [False, True])
def test_a_signal_to_one_rank_stops_both_and_one_process_resumes(options, train, unbroken, tmp_path, shard):
    codes, errors = two_ranks(options | {"output": tmp_path / "run", "shard": shard}, tmp_path, terminate_rank_1)
    assert codes == [1, 1] and all("Step 4 is saved" in error for error in errors)
    assert saved_steps(tmp_path / "run") == [4]
    assert_close(train(resume=True).output, unbroken)


def kill_rank_1(options):
    at_step(3, 1, lambda _: os._exit(7))


def test_a_rank_that_dies_ends_the_run(options, tmp_path):
    codes, errors = two_ranks(options | {"output": tmp_path / "run", "save_every": 1}, tmp_path, kill_rank_1)
    assert codes == [1, 7] and "Lost contact" in errors[0]
    assert saved_steps(tmp_path / "run") == [1, 2]


def give_rank_1_other_rows(options):
    options["data"] = sums(9, start=int(os.environ["RANK"]))


def test_ranks_with_different_data_refuse_to_train(options, tmp_path):
    codes, errors = two_ranks(options | {"output": tmp_path / "run"}, tmp_path, give_rank_1_other_rows)
    assert codes == [1, 1] and all("differ in the data" in error for error in errors)


def test_processes_that_did_not_meet_refuse_to_train_apart(train, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr("lora_ffn.distributed.world.PartialState", lambda cpu: SimpleNamespace(num_processes=1))
    with pytest.raises(LoraFfnError, match="would train apart"):
        train()
