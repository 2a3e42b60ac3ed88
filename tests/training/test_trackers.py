import sys
from contextlib import suppress
from unittest.mock import MagicMock

import pytest

from lora_ffn.runs.log import Step
from lora_ffn.runs.record import read_run
from lora_ffn.training.stopping import Interrupted
from lora_ffn.training.trackers import tracked


@pytest.fixture
def services(monkeypatch):
    wandb, mlflow = MagicMock(run=None), MagicMock()
    mlflow.active_run.return_value = None
    mlflow.utils.validation.configure_mock(MAX_PARAM_VAL_LENGTH=500, MAX_PARAMS_TAGS_PER_BATCH=100)
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    monkeypatch.setitem(sys.modules, "mlflow", mlflow)
    return wandb, mlflow


def track_a_step(folder, error=None):
    with suppress(ValueError, Interrupted), tracked(["wandb", "mlflow"], folder, read_run(folder), 1) as send:
        send(Step(1, 2.5, 0.1, 1.0, 10, 0.1))
        if error:
            raise error


@pytest.mark.parametrize(
    ("error", "status", "code"), [(None, "FINISHED", 0), (ValueError, "FAILED", 1), (Interrupted, "KILLED", 1)]
)
def test_the_services_learn_how_the_run_ended(services, unbroken, error, status, code):
    wandb, mlflow = services
    track_a_step(unbroken, error)
    mlflow.end_run.assert_called_once_with(status=status)
    wandb.init().finish.assert_called_once_with(exit_code=code)


@pytest.mark.parametrize("error", [None, ValueError])
def test_the_callers_runs_are_joined_and_left_open(services, unbroken, error):
    wandb, mlflow = services
    wandb.run, mlflow.active_run.return_value = MagicMock(), MagicMock()
    mlflow.get_run().data.params = {"lr": "theirs"}
    track_a_step(unbroken, error)
    assert not any(call.called for call in (wandb.init, wandb.run.finish, mlflow.start_run, mlflow.end_run))
    assert wandb.run.log.call_args.args[0]["loss"] == mlflow.log_metrics.call_args.args[0]["loss"] == 2.5
    assert {"lr", "rank"} & mlflow.log_params.call_args.args[0].keys() == {"rank"}
