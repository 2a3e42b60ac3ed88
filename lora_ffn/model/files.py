"""Find a checkpoint's files and read their tensors. Nothing here asks the hub."""

import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import torch
from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import HFValidationError
from safetensors import safe_open

from lora_ffn.storage import reading

SAFETENSORS = "model.safetensors"
FETCH_AGAIN = "Download or copy it again."


def local_folder(name: str, revision: str | None = None) -> Path | None:
    """The folder of that name, or the cached snapshot of that hub model."""
    if name and (folder := Path(name).expanduser()).is_dir():
        return folder
    with suppress(HFValidationError):
        if isinstance(cached := try_to_load_from_cache(name, "config.json", revision=revision), str):
            return Path(cached).parent
    return None


def shards(find: Callable[[str], Path | None], name: str = SAFETENSORS) -> list[Path]:
    """The file of that name, which transformers prefers, or else those in its index. Empty if any is missing."""
    names = {name}
    if not find(name) and (index := find(f"{name}.index.json")):
        with reading(index, FETCH_AGAIN):
            names = set(json.loads(index.read_bytes())["weight_map"].values())
    found = [path for name in sorted(names) if (path := find(name))]
    return found if len(found) == len(names) else []


def weight_files(name: str, revision: str | None) -> list[Path]:
    """The files that transformers would load, if all are on this machine."""
    folder = local_folder(name, revision)

    def find(file: str) -> Path | None:
        return folder / file if folder and (folder / file).is_file() else None

    return shards(find) or shards(find, "pytorch_model.bin")


class Checkpoint:
    """The tensors in some safetensors files."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self.files: dict[str, Path] = {}
        self.shapes: dict[str, torch.Size] = {}
        for path in paths:
            with reading(path, FETCH_AGAIN), safe_open(path, "pt") as file:
                for key in file.keys():  # noqa: SIM118
                    self.files[key], self.shapes[key] = path, torch.Size(file.get_slice(key).get_shape())

    def __getitem__(self, key: str) -> torch.Tensor:
        """Mapped anew each time, because pages that were read stay resident for as long as their mapping lives."""
        with safe_open(self.files[key], "pt") as file:
            return file.get_tensor(key)
