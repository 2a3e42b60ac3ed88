import pytest

from lora_ffn import finetune
from tests.training.support import sums


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    """Only there are results the same bit for bit."""
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")


@pytest.fixture(scope="session")
def options(tiny_folder):
    """Nine rows in steps of 4, 4 and 1, for three epochs."""
    data = {"data": sums(9), "eval_data": sums(3, start=20)}
    steps = {"batch_size": 4, "max_steps": 9, "lr": 2e-3}
    return data | steps | {"model": tiny_folder, "dtype": "float32", "rank": 4, "samples": 0}


@pytest.fixture
def train(options, tmp_path):
    def train(name="run", **changes):
        return finetune(**options | {"output": tmp_path / name, "quiet": True} | changes)

    return train


@pytest.fixture(scope="session")
def unbroken(options, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ACCELERATE_USE_CPU", "true")
        return finetune(**options, output=tmp_path_factory.mktemp("unbroken"), quiet=True).output
