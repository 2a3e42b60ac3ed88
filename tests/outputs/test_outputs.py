"""No command replaces what it reads, uses a damaged run, or prints terminal codes."""

import io
import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from lora_ffn import LoraFfnError, compare, evaluate, export, finetune, generate, inspect, load, merge
from lora_ffn.cli import main
from lora_ffn.generation import generate as generating
from lora_ffn.runs.record import read_run
from lora_ffn.training.results import read_result
from tests.training.support import files_of, sums

TRAINING = {"max_steps": 1, "samples": 0, "quiet": True, "dtype": "float32", "save_every": 1}


@pytest.fixture(scope="module")
def home(tiny_folder, tmp_path_factory):
    """A run that was trained on relative names, with everything that it read."""
    home = tmp_path_factory.mktemp("home")
    (home / "data").mkdir()
    for name, start in [("data/rows.jsonl", 0), ("held.jsonl", 20), ("other.jsonl", 40)]:
        (home / name).write_text("".join(json.dumps(row) + "\n" for row in sums(4, start)))
    (home / "system.csv").write_text("Be brief.")
    (home / "options.jsonl").write_text('{"overwrite": true}')
    shutil.copytree(tiny_folder, home / "base")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        finetune(model="base", data="data", eval_data="held.jsonl", system_file="system.csv", output="run", **TRAINING)
    return home


@pytest.fixture
def copy(home, tmp_path):
    return Path(shutil.copytree(home / "run", tmp_path / "run"))


@pytest.mark.parametrize("data", ["other.jsonl", "~/other.jsonl", "oth*.jsonl", "hard.jsonl", "soft.jsonl", "folder"])
def test_the_data_is_never_the_output_however_it_is_named(home, tmp_path, monkeypatch, data):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    shutil.copy(home / "other.jsonl", ".")
    Path("folder").mkdir()
    for link in ("hard.jsonl", "folder/rows.jsonl"):
        os.link("other.jsonl", link)
    os.symlink("other.jsonl", "soft.jsonl")
    with pytest.raises(LoraFfnError, match="would destroy --data"):
        generate(home / "run", data=data, output="other.jsonl", overwrite=True)


@pytest.mark.parametrize("age", ["new", "old"])
@pytest.mark.parametrize("name", ["data/rows.jsonl", "held.jsonl", "system.csv"])
def test_what_the_run_was_trained_on_is_safe_from_any_folder(home, copy, name, age, monkeypatch):
    monkeypatch.chdir(copy.parent)
    if age == "old":
        replace(read_run(copy), inputs=[]).write(copy)
    with pytest.raises(LoraFfnError, match="trained on"):
        evaluate(copy, data=home / "other.jsonl", metrics="bleu", predictions=home / name, overwrite=True)


@pytest.mark.parametrize(
    "name", ["run/loss.png", "run/run.json", "run/checkpoints/step-1/state.json", "base/config.json"]
)
def test_the_files_of_the_run_and_its_base_are_safe(home, tmp_path, name):
    (tmp_path / "link.png").symlink_to(home / name)
    with pytest.raises(LoraFfnError, match="would destroy a file of"):
        inspect(home / "run", output=tmp_path / "link.png", overwrite=True)


def test_a_loaded_runs_log_and_the_config_file_are_safe(home, capsys):
    with pytest.raises(LoraFfnError, match="would destroy a file of"):
        generate(load(home / "run"), "Hi", output=home / "run/metrics.jsonl", overwrite=True)
    options = str(home / "options.jsonl")
    with pytest.raises(SystemExit):
        main(["generate", str(home / "run"), "--prompt", "Hi", "--config", options, "--output", options])
    assert "would destroy --config" in capsys.readouterr().err


def test_results_that_are_kept_in_the_run_folder_can_be_replaced(copy):
    (copy / "replies.jsonl").write_text("old")
    generate(copy, "Hi", output=copy / "replies.jsonl", overwrite=True, max_new_tokens=1)
    assert json.loads((copy / "replies.jsonl").read_bytes())["prompt"] == "Hi"


@pytest.mark.parametrize(
    ("option", "name"),
    [("chat_template", "chat_template.jinja"), ("chat_template", ""), ("data", "checkpoints/rows.jsonl")],
)
def test_training_does_not_overwrite_what_it_reads(home, copy, option, name):
    shutil.copy(home / "other.jsonl", copy / "checkpoints/rows.jsonl")
    before = files_of(copy)
    with pytest.raises(LoraFfnError, match="would destroy --" + option.replace("_", "-")):
        finetune(model=home / "base", output=copy, overwrite=True, **{option: copy / name}, **TRAINING)
    assert files_of(copy) == before


def test_a_study_does_not_overwrite_what_a_variant_reads(home, tmp_path):
    (tmp_path / "study.json").write_text("{}")
    (tmp_path / "results.csv").write_text("Be brief.")
    variants = {"plain": {}, "brief": {"system_file": str(tmp_path / "results.csv")}}
    data = {"data": home / "other.jsonl", "eval_data": home / "held.jsonl"}
    with pytest.raises(LoraFfnError, match="would destroy --system-file"):
        compare(model=home / "base", variants=variants, output=tmp_path, overwrite=True, quiet=True, **data)
    assert (tmp_path / "results.csv").read_text() == "Be brief."


DAMAGE = {
    "junk": lambda content: b"\xffjunk",
    "empty": lambda content: b"",
    "no keys": lambda content: b"{}",
    "a list": lambda content: b"[1]",
    "cut": lambda content: content[:-12],
    "missing": None,
}
FILES = ["adapter_model.safetensors", "adapter_config.json", "tokenizer_config.json", "chat_template.jinja", "run.json"]


@pytest.mark.parametrize("name", [*FILES, "tokenizer.json"])
def test_every_command_names_a_damaged_file(copy, tmp_path, name):
    content = (copy / name).read_bytes()
    for how, damage in DAMAGE.items():
        if damage:
            (copy / name).write_bytes(damage(content))
        elif name != "run.json":  # without which the rest is a stock adapter
            (copy / name).unlink()
        for command in (
            lambda: evaluate(copy, data=sums(2)),
            lambda: merge(copy, tmp_path / "out"),
            lambda: export(copy, output=tmp_path / "out", model="someone/tiny"),
        ):
            with pytest.raises(LoraFfnError, match=name):
                command()
        assert list(tmp_path.iterdir()) == [copy], how


def test_one_changed_bit_in_the_weights_is_noticed(home, copy, tmp_path):
    content = (path := copy / "adapter_model.safetensors").read_bytes()
    path.write_bytes(content[:-4] + bytes([content[-4] ^ 1]) + content[-3:])
    with pytest.raises(LoraFfnError, match=r"adapter_model\.safetensors is damaged"):
        export(copy, gguf=tmp_path / "a.gguf")
    with pytest.raises(LoraFfnError, match=r"adapter_model\.safetensors is damaged"):
        finetune(model=home / "base", init_adapter=copy, output=tmp_path / "more", **TRAINING)


@pytest.mark.parametrize("key", ["settings", "format", "base", "stop_ids", "adapter", "versions", "results"])
@pytest.mark.parametrize("value", [None, "text", {"dtype": 1, "learn": 2, "lora-ffn": 3}])
def test_a_record_of_the_wrong_shape_is_named(home, tmp_path, key, value):
    (tmp_path / "run.json").write_text(json.dumps(json.loads((home / "run/run.json").read_bytes()) | {key: value}))
    with pytest.raises(LoraFfnError, match=r"run\.json"):
        read_run(tmp_path)


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX modes")
def test_merged_files_have_the_umasks_mode(home, tmp_path):
    before = os.umask(0o027)
    try:
        folder = merge(home / "run", tmp_path / "merged").output
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o777 for path in folder.iterdir()} == {0o640}
    assert folder.stat().st_mode & 0o777 == 0o750 and list(tmp_path.iterdir()) == [folder]


def test_the_gguf_file_may_go_into_the_exported_folder(home, tmp_path, monkeypatch):
    monkeypatch.setattr("lora_ffn.exports.export._check_hub_name", lambda name: None)
    result = export(home / "run", output=tmp_path / "out", gguf=tmp_path / "out/a.gguf")
    assert result.gguf.read_bytes().startswith(b"GGUF") and not list(tmp_path.rglob(".*"))
    assert read_run(result.output).inputs == []


def test_terminal_codes_in_prompts_and_replies_are_spelt_out(home, monkeypatch, capsys):
    reply, shown = "\x1b]0;title\x07a\tb\n👩\u200d💻\x9b", "\\x1b]0;title\\x07a\tb\n👩\u200d💻\\x9b"
    monkeypatch.setattr(generating, "reply_text", lambda *_: reply)
    main(["generate", str(home / "run"), "--prompt", "\x1b[2J", "two", "--max-new-tokens", "1"])
    assert capsys.readouterr().out == f"> \\x1b[2J\n{shown}\n\n> two\n{shown}\n"
    monkeypatch.setattr(generating, "stream_reply", lambda loaded, asked, config, show: show(reply) or reply)
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi\n"))
    main(["chat", str(home / "run")])
    assert capsys.readouterr().out == shown + "\n"


def test_a_record_that_gives_no_card_or_no_result_is_named(copy, tmp_path):
    record = read_run(copy)
    replace(record, results=record.results | {"eval_loss": "low"}).write(copy)
    for use in (lambda: export(copy, output=tmp_path / "out", model="someone/tiny"), lambda: read_result(copy)):
        with pytest.raises(LoraFfnError, match=r"run\.json is damaged"):
            use()
