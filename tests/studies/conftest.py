import json

import pytest


@pytest.fixture(scope="session")
def rows():
    return [{"prompt": f"say {i}", "completion": f"it is {i % 3}"} for i in range(60)]


@pytest.fixture(scope="session")
def data_file(tmp_path_factory, rows):
    path = tmp_path_factory.mktemp("data") / "my rows.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


@pytest.fixture(scope="session")
def small(tiny_folder, data_file):
    """The options of a study that takes about a second."""
    return {
        "model": tiny_folder,
        "data": data_file,
        "dtype": "float32",
        "strategies": ["gate_up", "minimal"],
        "rank": 4,
        "lrs": [1e-5, 1e-3, 1e-2],
        "seeds": [0, 1],
        "max_steps": 6,
        "batch_size": 4,
        "eval_fraction": 0.3,
        "choose_rows": 6,
        "sample_tokens": 4,
        "quiet": True,
    }
