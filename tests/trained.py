"""Fixtures for whatever uses a finished run."""

import shutil
from dataclasses import replace

import pytest
import torch

from lora_ffn import add_adapters, finetune
from lora_ffn.model.identity import fingerprint, first_values
from lora_ffn.runs.record import read_run
from tests.tiny import randomize_adapters


@pytest.fixture(scope="session")
def rows():
    return [{"q": f"{word} {i}", "a": reply} for i in range(12) for word, reply in [("cat", "mew"), ("DOG", "woof")]]


@pytest.fixture(scope="session")
def run(tiny_folder, rows, tmp_path_factory):
    """A real run that has learned its task, with a system prompt and named columns."""
    from lora_ffn.outputs.spreadsheet import write_csv

    folder = tmp_path_factory.mktemp("inference")
    write_csv(folder / "rows.csv", rows)
    data = {"data": folder / "rows.csv", "prompt_column": "q", "completion_column": "a", "eval_fraction": 0.2}
    training = {"strategy": "all_linear", "max_steps": 60, "batch_size": 6, "lr": 1e-2, "dtype": "float32"}
    finetune(model=tiny_folder, output=folder / "run", system="Be brief.", quiet=True, samples=0, **data, **training)
    return folder / "run"


@pytest.fixture
def make_run(run, tmp_path):
    """Saves a model as a base, and a run on it with random adapters. Returns the run and the adapted model."""

    def make(model, strategy="all_linear", std=0.05, settings=None, **options):
        model.save_pretrained(tmp_path / "base", max_shard_size="60KB")
        trained = getattr(torch, (settings or {}).get("dtype", "float32"))
        weights = fingerprint({name: value.to(trained) for name, value in first_values(model).items()})
        tuned = randomize_adapters(add_adapters(model.float(), strategy, rank=4, **options), std)
        folder = shutil.copytree(run, tmp_path / "run")
        tuned.save_pretrained(folder)
        record = read_run(run)
        base = {"name": str(tmp_path / "base"), "revision": None, "fingerprint": weights}
        replace(record, base=base, settings=record.settings | (settings or {})).write(folder)
        return folder, tuned

    return make
