import runpy
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from accelerate.commands.launch import _validate_launch_command, launch_command_parser
from accelerate.utils.launch import prepare_multi_gpu_env
from transformers import AutoModelForCausalLM, LlamaConfig

from lora_ffn import TrainConfig, evaluate, finetune
from lora_ffn.adapters.plan import plan_adapters
from lora_ffn.engine.memory import Adapters, estimate_memory
from lora_ffn.training.checkpoints import saved_steps
from tests.data.support import write_jsonl
from tests.training.support import log_of, sums

RECIPES = Path(__file__).parents[2] / "recipes"


@pytest.mark.parametrize("name", ["llama-1b", "llama-8b", "llama-8b-nf4"])
def test_configs_are_valid(name):
    assert TrainConfig.from_yaml(RECIPES / f"configs/{name}.yaml").model.startswith("meta-llama/")


def test_the_nf4_config_fits_a_16_gb_card_by_the_estimate():
    config = TrainConfig.from_yaml(RECIPES / "configs/llama-8b-nf4.yaml")
    with torch.device("meta"):
        shape = LlamaConfig(hidden_size=4096, intermediate_size=14336, num_key_value_heads=8, vocab_size=128256)
        model = AutoModelForCausalLM.from_config(shape)
    plan = plan_adapters(model, config)
    setting = {"quantized": config.quantize, "checkpointing": True, "device": torch.device("cuda")}
    estimate = estimate_memory(model, Adapters(plan.targets, plan.stored), config.max_length, torch.float16, **setting)
    assert config.quantize and estimate.total < 15e9


@pytest.mark.parametrize("name", ["ddp", "fsdp", "multi_node"])
def test_accelerate_reads_its_configs(name, monkeypatch):
    monkeypatch.setattr("accelerate.utils.launch.is_port_in_use", lambda port: False)
    words = ["--config_file", str(RECIPES / f"accelerate/{name}.yaml"), "--main_process_ip", "127.0.0.1", "x.py"]
    arguments, *_ = _validate_launch_command(launch_command_parser().parse_args(words))
    assert arguments.num_processes > 1
    assert (prepare_multi_gpu_env(arguments).get("ACCELERATE_USE_FSDP") == "true") == (name == "fsdp")


def test_the_own_loop_learns_and_leaves_an_adapter_that_the_commands_take(tiny_folder, tmp_path, monkeypatch, capsys):
    data = write_jsonl(tmp_path / "rows.jsonl", sums(200))
    monkeypatch.setattr(sys, "argv", ["own_loop.py", tiny_folder, str(data), str(tmp_path / "adapter")])
    runpy.run_path(str(RECIPES / "own_loop.py"))
    assert "held-out loss" in capsys.readouterr().out
    scores = evaluate(tmp_path / "adapter", data=data, dtype="float32")
    assert scores.totals["loss"] < scores.base.totals["loss"] - 0.1


def test_the_rewards_recipe_trains_on_both_rewards(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["rewards.py", tiny_folder])
    monkeypatch.setattr("lora_ffn.finetune", lambda **options: finetune(**options | {"max_steps": 1}), raising=False)
    runpy.run_path(str(RECIPES / "rewards.py"), run_name="__main__")
    [step] = log_of(next((tmp_path / "runs").glob("[!.]*")))
    assert step["reward"] == pytest.approx(0.7 * step["reward/names_the_city"] + 0.3 * step["reward/brevity"])


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGTERM")
def test_sigterm_to_the_launcher_saves_within_its_five_seconds(tiny_folder, tmp_path):
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--cpu", RECIPES / "finetune.py"]
    flags = ["--model", tiny_folder, "--dtype", "float32", "--max-steps", "100000", "--output", tmp_path]
    with subprocess.Popen([*launch, *flags], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as launcher:
        assert any(line.startswith("step 1/") for line in launcher.stdout)
        sent = time.monotonic()
        launcher.send_signal(signal.SIGTERM)
        errors = launcher.communicate()[1]
    assert time.monotonic() - sent < 5 and launcher.returncode != 0
    assert "is saved" in errors and saved_steps(tmp_path) == [len(log_of(tmp_path))]
