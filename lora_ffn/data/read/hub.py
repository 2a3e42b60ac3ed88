"""One split of a data set on the hub, without downloading the others."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from lora_ffn.config.data import SourceOptions
from lora_ffn.data.read.files import unknown_split
from lora_ffn.errors import LoraFfnError

MAX_CSV_COLUMNS = 1000


def _names(split: str) -> set[str]:
    """The splits in an expression of `datasets`, such as "train[:100]+test"."""
    return set(re.findall(r"[\w.]+", re.sub(r"\[.*?\]", "", split)))


def load_split(name: str, options: SourceOptions, wanted: Sequence[str]) -> tuple[str, Any]:
    """The split that was chosen, and its Dataset."""
    try:
        builder = _builder(name, options, wanted)
        files = getattr(builder.config, "data_files", None)  # offline, there is only the cache
        available = files or builder.info.splits
        split = next((split for split in wanted if _names(split) <= {*available, "all"}), None)
        if split is None:
            raise unknown_split(name, "the splits", map(str, available))
        for unused in set(files) - _names(split) if files and split != "all" else ():
            del builder.config.data_files[unused]
        builder.download_and_prepare(verification_mode="no_checks")  # the check is that every split is there
        return split, builder.as_dataset(split)
    except LoraFfnError:
        raise
    except Exception as error:  # the hub client, the network and every file format have their own
        raise LoraFfnError(
            f'"{name}" is neither a data file nor a data set that loads: {error}\n'
            "Check the name, --data-config, --data-revision and --split. "
            "A gated or private data set needs `hf auth login`."
        ) from None


def _builder(name: str, options: SourceOptions, wanted: Sequence[str]) -> Any:
    """`load_dataset` fetches every split. A part has a cache of its own, so that it never passes for the whole."""
    import datasets

    def builder_in(cache: str | None) -> Any:
        return datasets.load_dataset_builder(name, options.data_config, revision=options.data_revision, cache_dir=cache)

    with suppress(ConnectionError):  # offline, and not in the usual cache
        if os.path.isdir((whole := builder_in(None)).cache_dir):
            return whole
    parts = [part for split in wanted for part in sorted(_names(split))]
    part = builder_in(os.path.join(datasets.config.HF_DATASETS_CACHE, "lora_ffn", "-".join(parts)))
    if part.name == "csv" and part.info.features is None:  # pandas would turn 007 into 7, and NA into a blank
        part.config.converters = dict.fromkeys(range(MAX_CSV_COLUMNS), str)
        part.config.na_filter = False
    return part
