import pytest

from tests.rewards.support import letters
from tests.training.conftest import on_the_cpu, train  # noqa: F401


@pytest.fixture(scope="session")
def options(tiny_folder):
    """Seven prompts in steps of 3, 3 and 1."""
    rows = [{"prompt": f"Say {i}" + "!" * (i % 3), "level": i} for i in range(10)]
    sampling = {"reward": letters, "generations": 4, "max_new_tokens": 6}
    steps = {"data": rows[:7], "eval_data": rows[7:], "batch_size": 3, "max_steps": 4}
    return sampling | steps | {"model": tiny_folder, "dtype": "float32", "rank": 4, "samples": 0}
