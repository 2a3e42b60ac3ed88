import errno
import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM

from lora_ffn import LoraFfnError, TrainConfig, finetune
from lora_ffn.runs.record import FORMAT_VERSION, read_run
from lora_ffn.training.checkpoints import read_checkpoint, saved_steps
from lora_ffn.training.loop import Diverged
from tests.tiny import CHATML, tiny_model, tiny_tokenizer
from tests.training.support import Crash, assert_identical, crash_at, files_of, log_of, sums


@pytest.fixture(scope="module")
def crashed_once(options, tmp_path_factory):
    folder = tmp_path_factory.mktemp("crashed")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Crash):
        patch.setenv("ACCELERATE_USE_CPU", "true")
        finetune(**options, output=folder, quiet=True, save_every=2, on_step=crash_at(5))
    return folder


@pytest.fixture
def crashed(crashed_once, tmp_path):
    """A run that died after step 5, in its second epoch, with checkpoints at 2 and 4."""
    return shutil.copytree(crashed_once, tmp_path / "run")


def test_resuming_in_the_second_epoch_gives_the_unbroken_run(train, crashed, unbroken):
    seen = []
    train(resume=True, on_step=seen.append)
    assert [step.step for step in seen] == [5, 6, 7, 8, 9]
    assert_identical(crashed, unbroken)
    assert read_run(crashed).results["eval_loss_before"] == read_run(unbroken).results["eval_loss_before"]


def test_resuming_a_finished_run_changes_nothing(train, unbroken, tmp_path):
    folder = shutil.copytree(unbroken, tmp_path / "run")
    before = files_of(folder)
    assert len(train(resume=True).steps) == 9
    assert files_of(folder) == before


def test_the_engine_and_its_token_budget_are_reused(train):
    with pytest.raises(Crash):
        train(save_every=1, on_step=crash_at(1), max_steps=2, engine="plain", micro_batch_tokens=40)
    settings = read_run(train(resume=True, max_steps=2).output).settings
    assert (settings["engine"], settings["micro_batch_tokens"]) == ("plain", 40)


def test_a_template_that_prints_the_date_resumes_on_another_day(train, tmp_path):
    (tmp_path / "dated.jinja").write_text("{{ strftime_now('%Y-%m-%d') }}" + CHATML)
    dated = {"chat_template": tmp_path / "dated.jinja", "max_steps": 2}
    with pytest.raises(Crash):
        train(save_every=1, on_step=crash_at(1), template_date="2020-02-02", **dated)
    assert read_run(train(resume=True, **dated).output).format["template_date"] == "2020-02-02"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lr": 1e-3, "rank": 2}, "--rank was 4 and is now 2; --lr was 0.002 and is now 0.001"),
        ({"data": sums(9, start=1)}, "the data has changed"),
        ({"eval_data": sums(3, start=30)}, "the data has changed"),
    ],
)
def test_resuming_with_a_change_is_refused_by_name(train, crashed, change, message):
    before = files_of(crashed)
    with pytest.raises(LoraFfnError, match=message):
        train(resume=True, **change)
    assert files_of(crashed) == before


def test_resuming_on_other_base_weights_is_refused(train):
    loaded = {"tokenizer": tiny_tokenizer(), "save_every": 1}
    with pytest.raises(Crash):
        train(model=tiny_model(), on_step=crash_at(1), **loaded)
    with pytest.raises(LoraFfnError, match="weights have changed"):
        train(model=tiny_model(initializer_range=0.2), resume=True, **loaded)


def test_the_clock_saves_and_rotation_orders_steps_by_number(train):
    assert saved_steps(train(max_steps=11, save_minutes=1e-9).output) == [9, 10]


def test_a_checkpoint_holds_no_base_weight_and_no_pickle_and_stock_peft_loads_it(crashed):
    path = crashed / "checkpoints/step-4"
    state = read_checkpoint(path)
    assert all("lora_" in name for name in (*state.adapter, *state.optimizer.tensors))
    assert {file.suffix for file in path.iterdir()} <= {".safetensors", ".json", ".jsonl", ".jinja"}
    layer = AutoPeftModelForCausalLM.from_pretrained(path).base_model.model.model.layers[0]
    name = "base_model.model.model.layers.0.mlp.up_proj.lora_B.weight"
    assert torch.equal(layer.mlp.up_proj.lora_B["default"].weight, state.adapter[name])


@pytest.mark.parametrize("damage", ["truncated", "one bit", "missing"])
def test_a_damaged_newest_checkpoint_is_set_aside(train, crashed, unbroken, caplog, damage):
    path = crashed / "checkpoints/step-4/optimizer.safetensors"
    content = path.read_bytes()
    path.write_bytes(content[:100] if damage == "truncated" else content[:-1] + bytes([content[-1] ^ 1]))
    if damage == "missing":
        path.unlink()
    train(resume=True)
    assert "step-4 is damaged" in caplog.text and "Going back to step 2" in caplog.text
    assert (crashed / "checkpoints/step-4.damaged/adapter_model.safetensors").exists()
    assert_identical(crashed, unbroken)


def test_with_every_checkpoint_damaged_nothing_is_touched(train, crashed):
    for path in crashed.glob("checkpoints/*/metrics.jsonl"):
        path.write_text("")
    before = files_of(crashed)
    with pytest.raises(LoraFfnError, match="No other one is usable"):
        train(resume=True)
    assert files_of(crashed) == before


@pytest.mark.parametrize("save_every", [1, None], ids=["in a checkpoint", "in the final adapter"])
def test_a_full_disk_loses_nothing_that_was_saved(train, crashed, unbroken, monkeypatch, save_every):
    def fill(path, content):
        path.write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")

    saved = files_of(crashed / "checkpoints")
    with monkeypatch.context() as patch, pytest.raises(LoraFfnError, match=r"Cannot write to .*No space left"):
        patch.setattr(Path, "write_bytes", fill)
        train(resume=True, save_every=save_every, keep_checkpoints=1)
    assert files_of(crashed / "checkpoints") == saved
    assert not (crashed / "adapter_model.safetensors").exists()
    assert_identical(train(resume=True).output, unbroken)


def test_a_nan_loss_leaves_no_adapter_and_keeps_the_last_good_checkpoint(train, tmp_path):
    model = tiny_model()

    def poison(step):
        if step.step == 3:
            model.model.norm.weight.data.fill_(torch.nan)

    with pytest.raises(Diverged, match="at step 4 the loss"):
        train(model=model, tokenizer=tiny_tokenizer(), save_every=1, on_step=poison)
    folder = tmp_path / "run"
    assert not (folder / "adapter_model.safetensors").exists()
    assert (len(log_of(folder)), saved_steps(folder)) == (3, [2, 3])
    assert all(weight.isfinite().all() for weight in read_checkpoint(folder / "checkpoints/step-3").adapter.values())


def test_a_stored_folder_of_this_format_version_opens_and_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / f"format-{FORMAT_VERSION}", tmp_path / "copy"))
    record = read_run("run")
    assert (record.format_version, record.results, saved_steps(Path("run"))) == (FORMAT_VERSION, {}, [2])
    seen = []
    finetune(TrainConfig(**record.settings), resume=True, quiet=True, on_step=seen.append)
    assert [step.step for step in seen] == [3, 4, 5]
    for line, expected in zip(log_of("run"), json.loads(Path("unbroken.json").read_text()), strict=True):
        assert line == pytest.approx(expected, rel=1e-4)
