import json
import shutil
from pathlib import Path

import pytest

from lora_ffn import LoraFfnError
from lora_ffn.runs.record import read_run
from lora_ffn.training.checkpoints import saved_steps
from tests.training.support import Crash, assert_identical, crash_at, files_of, log_of


def test_the_default_folder_is_new_each_time_and_resume_finds_the_matching_one(train, unbroken, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(Crash):
        train(output=None, save_every=2, on_step=crash_at(3))
    other = train(output=None, max_steps=1).output
    resumed = train(output=None, resume=True).output
    assert sorted(Path("runs").iterdir()) == [resumed, other]
    assert_identical(resumed, unbroken)


def test_another_run_is_replaced_only_on_request_and_other_files_stay(train, tmp_path):
    folder = train(max_steps=2, save_every=1).output
    (folder / "notes.txt").write_text("mine")
    before = files_of(folder)
    with pytest.raises(LoraFfnError, match="already holds a run"):
        train()
    with pytest.raises(LoraFfnError, match=r"missing\.jsonl"):
        train(overwrite=True, data="missing.jsonl")
    with pytest.raises(LoraFfnError, match="would destroy --init-adapter"):
        train(overwrite=True, init_adapter=folder)
    assert files_of(folder) == before

    train(overwrite=True, max_steps=1)
    assert (len(log_of(folder)), saved_steps(folder), (folder / "notes.txt").read_text()) == (1, [], "mine")


@pytest.mark.parametrize("save_every", [None, 2])
def test_resuming_and_overwriting_keep_a_readme_that_the_user_added(train, tmp_path, save_every):
    with pytest.raises(Crash):
        train(output=tmp_path, save_every=save_every, on_step=crash_at(3))
    (tmp_path / "README.md").write_text("mine")
    train(output=tmp_path, resume=True)
    train(output=tmp_path, overwrite=True, max_steps=1)
    assert (tmp_path / "README.md").read_text() == "mine"


def test_overwriting_a_run_writes_a_new_card(train):
    card = train(max_steps=1).output / "README.md"
    train(max_steps=1, strategy="minimal_up", overwrite=True)
    assert "minimal_up" in card.read_text(encoding="utf-8")


@pytest.mark.parametrize("name", ["README.md", "adapter_model.safetensors", "config.json", "checkpoints"])
def test_files_that_no_run_wrote_are_never_replaced(train, tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(LoraFfnError, match=f"already holds {name}"):
        train(output=tmp_path, overwrite=True)
    assert files_of(tmp_path) == {tmp_path / name: b"mine"}


def test_another_programs_run_json_does_not_make_a_folder_replaceable(train, tmp_path):
    (tmp_path / "run.json").write_text('{"lr": 1}')
    (tmp_path / "README.md").write_text("mine")
    before = files_of(tmp_path)
    with pytest.raises(LoraFfnError, match="another --output"):
        train(output=tmp_path, overwrite=True)
    assert files_of(tmp_path) == before


def test_a_run_resumes_with_another_path_to_its_model(train, unbroken, tiny_folder):
    with pytest.raises(Crash):
        train(save_every=2, on_step=crash_at(3))
    assert_identical(train(model=f"{tiny_folder}/", resume=True).output, unbroken)


def test_a_second_run_aimed_at_a_busy_folder_is_refused(train, unbroken):
    def intrude(step):
        with pytest.raises(LoraFfnError, match="Another run is writing"):
            train(overwrite=True)

    assert_identical(train(on_step=intrude).output, unbroken)


def test_an_unwritable_folder_is_named(train, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(LoraFfnError, match=r"Cannot write to .*file"):
        train("file/run")


def test_a_newer_or_unreadable_record_is_refused(unbroken, tmp_path):
    path = Path(shutil.copy(unbroken / "run.json", tmp_path))
    path.write_text(json.dumps(json.loads(path.read_bytes()) | {"format_version": 99}))
    with pytest.raises(LoraFfnError, match="Upgrade"):
        read_run(tmp_path)
    path.write_text("{")
    with pytest.raises(LoraFfnError, match=r"run\.json is damaged"):
        read_run(tmp_path)
