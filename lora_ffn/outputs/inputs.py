"""The files that a command reads, and the rule that none of its outputs may replace one."""

import glob
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any

from lora_ffn.config.base import Options, flag
from lora_ffn.config.data import SourceOptions
from lora_ffn.data.read.sources import find_sources
from lora_ffn.errors import LoraFfnError
from lora_ffn.model.files import local_folder
from lora_ffn.runs.record import CHECKPOINTS, CURVE, LOG, RunRecord, is_run
from lora_ffn.storage import real_path

# Of the files in a run folder, those with these endings are results that the user keeps there.
_RESULTS = (".jsonl", ".csv", ".png")


def check_inputs_survive(
    outputs: Iterable[Path], output_flag: str, options: Options, run: RunRecord | None = None
) -> None:
    """Refuse to replace these files and folders if one is or holds an input of the command, or of the `run` it uses.

    Files are compared by device and inode, so no spelling and no link hides one.
    """
    files = (path for output in outputs for path in (output, *output.rglob("*")))
    replaced = {_identity(path): path for path in files if path.is_file()}
    if not replaced:
        return
    for what, paths in _inputs(options, run, list(replaced.values())):
        for path in filter(os.path.isfile, paths):
            if output := replaced.get(_identity(path)):
                alias = "" if os.path.abspath(path) == os.path.abspath(output) else f" ({path})"
                raise LoraFfnError(
                    f"Replacing {output} would destroy {what}{alias}, which even --overwrite does not allow. "
                    f"Choose another {output_flag}."
                )


def data_files(settings: Mapping[str, Any]) -> dict[str, list[Path]]:
    """The local files from which these options make tokens, by option."""
    files = {"data": _sources(settings.get("data"), settings.get("split"))}
    if settings.get("eval_data") or settings.get("eval_split"):
        names = settings["eval_data"] or settings["data"]
        files["eval_data"] = _sources(names, settings["eval_split"], held_out=True)
    for option in ("system_file", "chat_template"):
        files[option] = (
            [real_path(name)] if os.path.isfile(name := os.path.expanduser(settings.get(option) or "")) else []
        )
    return files


def _inputs(options: Options, run: RunRecord | None, outputs: list[Path]) -> Iterator[tuple[str, Iterable[Path]]]:
    settings = options.model_dump()
    yield "--config", [options.config_file] if options.config_file else []
    for option, paths in data_files(settings).items():
        yield flag(option), paths
    for option in ("model", "chat_template", "init_adapter"):
        yield flag(option), _folder_files(settings.get(option), settings.get("revision"))
    yield "a file of the run" if run else "a file of the model", _folder_files(settings.get("target"))
    if run:
        # The run of a checkpoint, or of a loaded model, goes by no name in the options.
        folders = {real_path(output).parent for output in outputs}
        yield "a file of a run", (path for folder in filter(is_run, folders) for path in _folder_files(str(folder)))
        yield "a file of the run's base", _folder_files(run.base["name"], run.base["revision"])
        yield "a file that the run was trained on", _trained_on(run, outputs, reread=not settings.get("data"))


def _trained_on(run: RunRecord, outputs: list[Path], reread: bool) -> Iterator[Path]:
    yield from map(Path, run.inputs)
    known = bool(run.inputs) and all(map(os.path.exists, run.inputs))
    if reread or not known:
        yield from (path for paths in data_files(run.settings).values() for path in paths)
    if not known:
        # The run is old or its files have moved, so its relative names may start from any folder.
        names = [*run.settings["data"], *run.settings["eval_data"], run.settings["system_file"] or ""]
        parts = ([part for part in PurePath(name).parts if part != ".."] for name in names if name)
        tails = [str(PurePath(*tail or "*")) for tail in parts]
        patterns = [pattern for tail in tails for pattern in (glob.escape(tail), tail.replace("**/", ""))]
        for output in outputs:
            places = [Path(os.path.abspath(output)), *real_path(output).parents, real_path(output)]
            if any(place.match(pattern) for place in places for pattern in patterns):
                yield output


def _sources(names: list[str] | None, split: str | None, held_out: bool = False) -> list[Path]:
    paths: list[Path] = []
    for name in names or ():
        if os.path.isfile(local := os.path.expanduser(name)):
            paths.append(Path(local))
        elif os.path.isdir(local) or glob.glob(local, recursive=True):  # anything else is on the hub, or gone
            with suppress(LoraFfnError):  # whatever reads them will say so
                sources = find_sources(SourceOptions(data=[name], split=split), held_out=held_out)
                paths += [path for source in sources for path in source.paths]
    return paths


def _folder_files(name: str | None, revision: str | None = None) -> list[Path]:
    """The files of a model or a run, in a folder or in the hub's cache."""
    if not (folder := local_folder(name or "", revision)):
        return []
    if not is_run(folder):
        return list(folder.iterdir())
    own = [path for path in folder.iterdir() if path.suffix.lower() not in _RESULTS or path.name in (LOG, CURVE)]
    return [*own, *(folder / CHECKPOINTS).rglob("*")]


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino
