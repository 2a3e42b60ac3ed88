import os
import subprocess
import sys

import pytest

from lora_ffn import LoraFfnError, TrainConfig
from lora_ffn.cli import COMMANDS, main
from lora_ffn.cli.flags import parse


def flags(*words):
    return parse(TrainConfig, [str(word) for word in words], "train")


def test_a_yaml_file_gives_the_same_run_as_flags(tmp_path):
    path = tmp_path / "run.yaml"
    path.write_text(
        "\ufefflr: 2e-5\r\nbatch-size: 4\r\nshuffle: false\r\ndata: a.csv\r\n"
        "chat_template_kwargs: {enable_thinking: false}\r\n",
        encoding="utf-8",
    )
    typed = flags(
        *["--lr", "2e-5", "--batch-size", 4, "--no-shuffle", "--data", "a.csv"],
        *["--chat-template-kwargs", '{"enable_thinking": false}'],
    )
    assert flags("--config", path) == typed
    assert (typed.lr, typed.data, typed.shuffle) == (2e-5, ["a.csv"], False)


def test_a_flag_overrides_the_file_even_with_the_default_value(tmp_path):
    path = tmp_path / "run.yaml"
    path.write_text("rank: 4\nstrategy: full\n")
    config = flags("--config", path, "--rank=16")
    assert (config.rank, config.strategy) == (16, "full")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("stratgy: full", 'Did you mean "strategy"'),
        ("rank: 0", '--rank cannot be "0"'),
        ("lr: .nan", "--lr cannot be"),
        ("- rank", "option: value"),
        ("rank: [", "Cannot read"),
        ("rank: 4\nrank: 8", "twice"),
        ("chat_template_kwargs: {day: 2024-01-02}", "JSON"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, text, message):
    path = tmp_path / "run.yaml"
    path.write_text(text)
    with pytest.raises(LoraFfnError, match=f"run.yaml.*{message}|{message}.*run.yaml"):
        flags("--config", path)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["trian"], 'Did you mean "train"'),
        (["train", "--strategy", "gate"], "gate_up"),
        (["train", "--rank", "0"], "--rank"),
        (["train", "--data", "a.csv", "--data=b.csv"], "--data is given more than once"),
    ],
)
def test_bad_input_ends_in_a_message_and_a_failure(capsys, words, message):
    with pytest.raises(SystemExit) as stop:
        main(words)
    assert stop.value.code != 0
    assert message in capsys.readouterr().err


def test_help_for_every_command_needs_no_torch():
    script = f"""
import contextlib, sys
from lora_ffn.cli import main
for name in {list(COMMANDS)}:
    with contextlib.suppress(SystemExit):
        main([name, "--help"])
assert "torch" not in sys.modules
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, encoding="utf-8", check=True).stdout
    assert all(f"usage: lora-ffn {name}" in output for name in COMMANDS)


@pytest.mark.parametrize(("user_threads", "launcher_flag"), [(None, None), ("1", None), (None, "--num_cpu_threads=1")])
def test_only_the_launchers_own_thread_limit_is_lifted(user_threads, launcher_flag):
    child = (
        "import os, psutil; from lora_ffn.process import tune_process;"
        "psutil.cpu_count = lambda logical: 8; os.sched_getaffinity = lambda pid: range(6);"
        "tune_process(); print(os.environ['OMP_NUM_THREADS'])"
    )
    launcher = (
        f"import os, subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}],"
        "env=os.environ | {'OMP_NUM_THREADS': '1', 'ACCELERATE_MIXED_PRECISION': 'no'})"
    )
    env = {name: value for name, value in (os.environ | {"OMP_NUM_THREADS": user_threads}).items() if value is not None}
    command = [sys.executable, "-c", launcher, *filter(None, [launcher_flag])]
    threads = subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout
    assert int(threads) == (1 if user_threads or launcher_flag else 6)
