"""Against a stand-in for the hub: a folder for each revision, loaded by the real builders of `datasets`."""

import datasets
import pytest

from lora_ffn.errors import LoraFfnError
from tests.data.support import texts


@pytest.fixture
def hub(tmp_path, monkeypatch):
    for revision in ("main", "v1"):
        (tmp_path / revision).mkdir()
        (tmp_path / revision / "train.csv").write_text(f"prompt,completion\n{revision},007\nNA,1.50\n")
        (tmp_path / revision / "test.csv").write_text("prompt,completion\nheld,out\n")
    real = datasets.load_dataset_builder

    def builder(name, config, revision, cache_dir):
        assert name == "org/name"
        return real(str(tmp_path / (revision or "main")), config, cache_dir=cache_dir or str(tmp_path / "cache"))

    monkeypatch.setattr(datasets, "load_dataset_builder", builder)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    return tmp_path


def test_only_the_split_in_use_is_fetched_and_its_cells_are_kept(hub):
    assert texts("org/name") == [["main", "007"], ["NA", "1.50"]]
    assert [path.stem.rpartition("-")[2] for path in hub.rglob("*.arrow")] == ["train"]
    assert texts("org/name", split="test") == [["held", "out"]]


def test_a_revision_and_a_slice_can_be_chosen(hub):
    assert texts("org/name", data_revision="v1", split="train[:1]+test") == [["v1", "007"], ["held", "out"]]


def test_an_unknown_split_lists_the_known(hub):
    with pytest.raises(LoraFfnError, match="has the splits train, test"):
        texts("org/name", split="dev")
