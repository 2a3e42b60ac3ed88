"""Runs and studies outlive the options and the defaults that they were made with."""

import json
import shutil
from pathlib import Path

import pytest

from lora_ffn import LoraFfnError, TrainConfig, compare, finetune
from lora_ffn.config.engine import EngineOptions
from lora_ffn.config.history import OLDEST
from lora_ffn.config.study import StudyConfig
from lora_ffn.config.train import RunOptions
from lora_ffn.runs.record import read_run
from lora_ffn.studies import compare as studies
from lora_ffn.studies import variants
from tests.training.support import log_of, sums


class Later(TrainConfig):
    """A later release, with other defaults."""

    schedule: str = "linear"
    weight_decay: float = 0.1


class LaterStudy(Later, StudyConfig):
    lr: float = 1e-3


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """The settings that the stored run's command named."""
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "format-1", tmp_path / "copy"))
    settings = json.loads(Path("run/run.json").read_bytes())["settings"]
    return {name: value for name, value in settings.items() if value != OLDEST.get(name)} | {"resume": True}


def test_every_option_that_affects_the_result_says_what_older_runs_had():
    free = {*RunOptions.model_fields, *EngineOptions.model_fields, "trust_remote_code"}
    assert StudyConfig.model_fields.keys() - free - OLDEST.keys() == set()


def test_an_old_run_resumes_as_it_began_after_options_and_defaults_change(stored):
    assert not {"schedule", "weight_decay"} & stored.keys()
    finetune(Later(**stored), quiet=True)
    assert read_run("run").settings["optimizer"] == "adamw"
    for line, expected in zip(log_of("run"), json.loads(Path("unbroken.json").read_text()), strict=True):
        assert line == pytest.approx(expected, rel=1e-4)


def test_naming_the_new_default_is_still_a_change(stored):
    with pytest.raises(LoraFfnError, match="--optimizer was 'adamw' and is now 'muon'"):
        finetune(Later(**stored, optimizer="muon"), quiet=True)


def test_a_run_that_lacks_an_engine_option_resumes(stored):
    record = json.loads(Path("run/run.json").read_bytes())
    del record["settings"]["activation_checkpointing"]
    Path("run/run.json").write_text(json.dumps(record))
    assert len(finetune(**stored, quiet=True).steps) == 5


def test_an_old_study_resumes_as_it_began_after_options_and_defaults_change(tiny_folder, tmp_path, monkeypatch):
    options = {"model": tiny_folder, "data": sums(4), "eval_data": sums(4, 9), "strategies": "minimal", "seeds": 0}
    options |= {"max_steps": 1, "samples": 0, "output": tmp_path, "quiet": True, "dtype": "float32"}
    first = compare(**options, optimizer="adamw")
    record = json.loads((tmp_path / "study.json").read_bytes())
    del record["settings"]
    (tmp_path / "study.json").write_text(json.dumps(record))

    monkeypatch.setattr(studies, "StudyConfig", LaterStudy)
    monkeypatch.setattr(variants, "TrainConfig", Later)
    with pytest.raises(LoraFfnError, match="--optimizer was 'adamw' and is now 'muon'"):
        compare(**options, resume=True, optimizer="muon")
    assert compare(**options, resume=True).trials == first.trials
