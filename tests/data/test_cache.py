import os
import shutil

import pytest
from filelock import FileLock

from lora_ffn.data import build
from lora_ffn.data import prepare as prepare_module
from lora_ffn.data.cache import CHECKSUMS
from lora_ffn.data.corpus import FILES, SUMMARY
from lora_ffn.errors import LoraFfnError
from lora_ffn.storage import SCRATCH
from tests.data.support import prepared
from tests.tiny import tiny_tokenizer

TOKENIZER = tiny_tokenizer()
DAMAGE = {
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "cut": lambda path: path.write_bytes(path.read_bytes()[:-8]),
    "deleted": os.remove,
    "a folder": lambda path: (path.unlink(), path.mkdir()),
}


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("LORA_FFN_CACHE", str(tmp_path))
    return tmp_path


def use(letter):
    return prepared([{"prompt": f"{letter}{i}", "completion": "a"} for i in range(3)], TOKENIZER)


def entries(root):
    return {path for path in root.iterdir() if path.is_dir()}


@pytest.mark.parametrize("damage", DAMAGE)
def test_an_entry_with_any_file_damaged_is_rebuilt(root, damage):
    expected = list(use("a").train)
    (folder,) = entries(root)
    for name in (*FILES, SUMMARY, CHECKSUMS):
        intact = {path.name: path.read_bytes() for path in folder.iterdir()}
        DAMAGE[damage](folder / name)
        assert list(use("a").train) == expected
        assert {path.name: path.read_bytes() for path in folder.iterdir()} == intact


def test_an_entry_copied_over_another_is_rebuilt(root):
    expected = list(use("a").train)
    (first,) = entries(root)
    use("b")
    shutil.copytree((entries(root) - {first}).pop(), first, dirs_exist_ok=True)
    assert list(use("a").train) == expected


def test_the_least_recently_used_entry_goes_first(root, monkeypatch):
    folders = {}
    for age, letter in enumerate("ab", 1):
        use(letter)
        (folders[letter],) = entries(root) - set(folders.values())
        os.utime(folders[letter] / CHECKSUMS, (age, age))
    size = sum(path.stat().st_size for path in folders["a"].iterdir())
    monkeypatch.setenv("LORA_FFN_CACHE_GB", str(2.5 * size / 1e9))
    use("a")
    use("c")
    assert (len(entries(root)), folders["a"].exists(), list(root.glob(folders["b"].name + "*"))) == (2, True, [])


def test_an_entry_in_use_stays_whatever_the_limit(root, monkeypatch):
    monkeypatch.setenv("LORA_FFN_CACHE_GB", "0")
    view = use("a").train.select([0])
    (held,) = entries(root)
    use("b")
    assert held.exists()
    del view
    use("b")
    assert not held.exists()


def test_what_stopped_processes_left_is_removed_and_nothing_else(root):
    stale, old, building, foreign = (digit * 32 for digit in "1234")
    for name in (f"{stale}/{SCRATCH}0/ids", f"{stale}.lock", f"{stale}.{old}.lock", f"{old}.partial/ids"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    kept = [root / building / SCRATCH / "ids", root / foreign / "thesis.txt", root / "notes" / "ids"]
    for path in kept:
        path.parent.mkdir(parents=True)
        path.touch()
    with FileLock(root / f"{building}.lock"):
        use("a")
    assert all(path.exists() for path in kept)
    assert [*root.glob(f"{stale}*"), *root.glob(f"{old}*")] == []


def test_an_intact_entry_is_not_built_again(root, monkeypatch):
    built = []
    monkeypatch.setattr(prepare_module, "build_corpus", lambda *a, **k: built.append(build.build_corpus(*a, **k)))
    assert use("a").fingerprint == use("a").fingerprint
    assert len(built) == 1


def test_a_bad_limit_or_a_full_disk_names_the_setting(root, monkeypatch):
    def full(*args, **options):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(prepare_module, "build_corpus", full)
    with pytest.raises(LoraFfnError, match=r"No space left.*LORA_FFN_CACHE to another"):
        use("a")
    monkeypatch.setenv("LORA_FFN_CACHE_GB", "ten")
    with pytest.raises(LoraFfnError, match="LORA_FFN_CACHE_GB cannot"):
        use("a")
