"""Find a checkpoint's files on this machine. Nothing here asks the hub."""

import json
from contextlib import suppress
from pathlib import Path

from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import HFValidationError


def local_folder(name: str, revision: str | None = None) -> Path | None:
    """The folder of that name, or the cached snapshot of that hub model."""
    if name and (folder := Path(name).expanduser()).is_dir():
        return folder
    with suppress(HFValidationError):
        if isinstance(cached := try_to_load_from_cache(name, "config.json", revision=revision), str):
            return Path(cached).parent
    return None


def weight_files(folder: Path) -> list[Path]:
    """The files that transformers would load, in its order of preference. Empty if any is missing."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (folder / name).is_file():
            return [folder / name]
        if (index := folder / f"{name}.index.json").is_file():
            shards = sorted({folder / shard for shard in json.loads(index.read_bytes())["weight_map"].values()})
            return shards if all(map(Path.is_file, shards)) else []
    return []
