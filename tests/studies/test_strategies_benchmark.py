import csv
import importlib
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import ttest_rel

from lora_ffn import LoraFfnError


@pytest.fixture
def benchmark(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    monkeypatch.setenv("PYTHONPATH", "")  # so that what checkout.py sets is undone
    return importlib.import_module("strategies")


def test_the_plan_is_followed_from_the_results_file_alone(benchmark, tmp_path, monkeypatch, capsys):
    rng, asked = np.random.default_rng(0), {}

    def measure(run, lrs, *_):
        assert run not in asked
        asked[run] = lrs
        gaps = {"attention": -100, "down": 0 if run.task == "gsm8k" else 200}
        rows = rng.normal(1000 + gaps.get(run.strategy, 0), 5, 20).round().astype(int).tolist()
        lr = 0.01 if run.strategy == "full" else max(lrs, default=0.01)
        drift = (0.4 if run.strategy == "down" else 0.1) * 2**run.seed
        return benchmark.Outcome("rows", "cpu", lr, False, run.rank, drift, rows)

    monkeypatch.setattr(benchmark, "measure", measure)
    monkeypatch.setattr(benchmark, "draw", lambda *_: None)
    command = ["--data", "unread", "--results", str(tmp_path / "results.jsonl")]
    benchmark.main([*command, "--trials", "20"])
    assert len(asked) == 20 and "20 of 21 trials have run. Make no claim" in capsys.readouterr().out
    benchmark.main(command)

    assert len(asked) == 7 * 9 + 2 * 9 + (7 * 3 - 2) + 4 * 3 + 9 + 6, "full keeps its rate, and so two of its trials"
    medium = {(run.task, run.strategy) for run in asked if run.model == benchmark.MEDIUM}
    assert medium == {("gsm8k", "gate_up"), ("gsm8k", "down"), ("gsm8k", "attention")}
    tuned = [lrs for run, lrs in asked.items() if (run.tuned, run.optimizer, run.strategy) == (True, "muon", "down")]
    assert tuned == [[0.005, 0.01, 0.02], [0.02], [0.02]]
    text = (tmp_path / "results.md").read_text(encoding="utf-8")
    assert "Make no claim" not in text
    lines = text.split("## ")[1].splitlines()
    calls = {cells[0]: cells[6] for line in lines if len(cells := line[2:].split(" | ")) > 6}
    assert (calls["attention"], calls["down"], calls["full"]) == ("better", "worse", "the same within 2%")
    [down] = [line for line in lines if line.startswith("| down |")]
    assert down.endswith("| 0.933 | 4.00x (4.00 to 4.00) |"), "what a seed does to all strategies alike is no noise"


def test_the_interval_of_two_adapters_seconds_is_the_paired_t_interval_of_their_logarithms(benchmark):
    seconds = {"gate_up-r12": [1.0, 2.0, 4.0, 3.0], "down-r24": [0.9, 1.5, 3.4, 2.8]}
    runs = benchmark.tables("1.7b", {})[0].runs
    results = dict.fromkeys(runs, benchmark.Outcome("rows", "cpu", rows=[1, 2]))
    table = benchmark.Table("1.7b", "banking77", runs, results, seconds)
    expected = ttest_rel(np.log(seconds["down-r24"]), np.log(seconds["gate_up-r12"])).confidence_interval()
    assert table.time("down")[1:] == pytest.approx(np.exp(expected))


@pytest.mark.slow
def test_every_stage_runs_on_a_tiny_model(benchmark, tiny_folder, tmp_path, monkeypatch):
    def write_rows(reply):
        for name, numbers in {"train.csv": range(20), "test.csv": range(15, 40)}.items():
            with open(tmp_path / name, "w", newline="") as file:
                csv.writer(file).writerows([("q", "a"), *((f"secret {n}", f"{reply} {n % 3}") for n in numbers)])

    task = benchmark.Task("train.csv", "test.csv", ("q", "a"), 3, 2, test_rows=8, validation_rows=4)
    small = {"tasks": ("e2e",), "model": tiny_folder, "seeds": 2, "ranks": {"gate_up": 2, "down": 4}}
    stages = {name: replace(benchmark.STAGES[name], **small) for name in (benchmark.FIRST, "tuned", "adamw")}
    monkeypatch.setattr(benchmark, "TASKS", {"e2e": task})
    monkeypatch.setattr(benchmark, "STAGES", stages)
    results = tmp_path / "out" / "results.jsonl"
    command = ["--data", str(tmp_path), "--results", str(results), "--stages", *stages]

    write_rows("it is")
    benchmark.main([*command, "--trials", "1"])
    write_rows("it was")
    with pytest.raises(LoraFfnError, match="differ from those of the stored results"):
        benchmark.main(command)
    write_rows("it is")
    benchmark.main(command)
    assert [len(json.loads(line)[1]["rows"]) for line in results.read_bytes().splitlines()] == [8] * 12
    monkeypatch.setattr(benchmark, "TIMED", (benchmark.FIRST,))
    benchmark.main([*command, "--time"])
    assert set(json.loads(results.with_suffix(".seconds.json").read_bytes())["e2e"]) == {"gate_up-r2", "down-r4"}
    assert results.with_suffix(".md").read_text(encoding="utf-8").count("Time over gate_up's") == 1
    assert b"secret" not in results.read_bytes()
    assert results.with_suffix(".png").read_bytes().startswith(b"\x89PNG")
