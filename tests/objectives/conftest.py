import pytest

import lora_ffn
from tests.tiny import randomize_adapters, tiny_model
from tests.training.conftest import on_the_cpu  # noqa: F401


@pytest.fixture(scope="session")
def start(tmp_path_factory):
    """An adapter that differs from the base, as a supervised run's does."""
    folder = tmp_path_factory.mktemp("start")
    randomize_adapters(lora_ffn.add_adapters(tiny_model(), rank=4)).save_pretrained(folder)
    return folder
