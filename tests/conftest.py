import os

import pytest
import torch
from hypothesis import Phase, settings

pytest_plugins = ["tests.trained"]

# No shrinking: with a model in the loop it takes minutes.
settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, phases=[Phase.explicit, Phase.generate]
)
settings.load_profile("seeded")

torch.set_num_threads(1)  # the models are tiny, and pytest-xdist uses the other cores
os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(scope="session", autouse=True)
def private_token_cache(tmp_path_factory):
    os.environ["LORA_FFN_CACHE"] = str(tmp_path_factory.mktemp("token-cache"))


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """A checkpoint folder: a random two-layer Llama with a byte-level chat tokenizer."""
    from tests.tiny import tiny_model, tiny_tokenizer

    folder = tmp_path_factory.mktemp("tiny-llama")
    tiny_model().save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)
