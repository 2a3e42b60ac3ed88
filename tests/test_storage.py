import os
import signal
import stat
import subprocess
import sys

import pytest

from lora_ffn import LoraFfnError
from lora_ffn.storage import atomic_write, check_writable, new_folder, new_path

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals, limits and modes")


def in_child(code, folder):
    prelude = "import os, sys\nfrom pathlib import Path\nfrom lora_ffn.storage import *\nfolder = Path(sys.argv[1])\n"
    return subprocess.run([sys.executable, "-c", prelude + code, folder], capture_output=True, text=True)


def test_two_writers_in_one_folder_keep_their_drafts_apart(tmp_path):
    with atomic_write(tmp_path) as first:
        (first / "a").write_text("1")
        with atomic_write(tmp_path) as second:
            (second / "b").write_text("2")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a": "1", "b": "2"}


@pytest.mark.parametrize("exists", [False, True])
def test_an_output_has_one_writer(tmp_path, exists):
    folder = tmp_path if exists else tmp_path / "out"
    with new_folder(folder, "config.json") as draft:
        (draft / "config.json").write_text("first")
        with pytest.raises(LoraFfnError, match="Another run is writing"), new_folder(folder, "config.json"):
            pass
    assert {path.name: path.read_text() for path in folder.iterdir()} == {"config.json": "first"}


def test_a_file_that_appeared_during_the_work_is_kept(tmp_path):
    (tmp_path / "out.csv").write_text("theirs")
    with pytest.raises(LoraFfnError, match="in the meantime"), new_path(tmp_path / "out.csv"):
        pass
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"out.csv": "theirs"}


@posix
@pytest.mark.parametrize("name", ["SIGTERM", "SIGKILL"])
def test_a_stopped_writer_leaves_no_output_and_the_next_one_clears_up(tmp_path, name):
    number = getattr(signal, name)
    code = f"with new_folder(folder, 'b') as draft:\n (draft / 'a').write_text('half')\n os.kill(os.getpid(), {number})"
    assert in_child(code, tmp_path / "out").returncode in (-number, 128 + number)
    assert not (tmp_path / "out").exists() and any(tmp_path.iterdir()) == (name == "SIGKILL")
    with new_folder(tmp_path / "out", "b") as draft:
        (draft / "b").touch()
    assert sorted(tmp_path.rglob("*")) == [tmp_path / "out", tmp_path / "out" / "b"]


@posix
@pytest.mark.parametrize(("limit", "checked"), [(0, ""), (100, "checked\n")])
def test_a_full_disk_shows_early_if_it_can_and_leaves_the_old_file(tmp_path, limit, checked):
    (tmp_path / "out.csv").write_text("old")
    code = f"import resource\nresource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, {limit}))\n"
    code += "check_writable(folder)\nprint('checked')\n"
    done = in_child(
        code + "with new_path(folder, overwrite=True) as draft: draft.write_text('x' * 999)", tmp_path / "out.csv"
    )
    assert done.stdout == checked and f"Cannot write to {tmp_path / 'out.csv'}" in done.stderr
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"out.csv": "old"}


@posix
def test_a_replaced_file_keeps_its_mode_and_its_link(tmp_path):
    (tmp_path / "real.csv").touch(0o600)
    (tmp_path / "link.csv").symlink_to("real.csv")
    with new_path(tmp_path / "link.csv", overwrite=True) as draft:
        draft.write_text("new")
    assert (tmp_path / "real.csv").read_text() == "new"
    assert stat.S_IMODE((tmp_path / "real.csv").stat().st_mode) == 0o600


def test_checking_a_destination_creates_nothing(tmp_path):
    check_writable(tmp_path / "a" / "b.csv")
    assert not any(tmp_path.iterdir())
    (tmp_path / "a").touch()
    with pytest.raises(LoraFfnError, match="Cannot write to"):
        check_writable(tmp_path / "a" / "b.csv")
