"""Checkpoints: run folders of their own under checkpoints/, with the optimizer's state and a checksum of each file."""

import json
import logging
import re
import zlib
from pathlib import Path

from safetensors.torch import load, save

from lora_ffn.errors import LoraFfnError
from lora_ffn.optimizers.state import OptimizerState
from lora_ffn.runs.log import Step, best_step, parse_log
from lora_ffn.runs.record import CHECKPOINTS, LOG, WEIGHTS, RunRecord
from lora_ffn.storage import atomic_write, clear_scratch, parse_json, reading, remove, writing
from lora_ffn.training.folder import write_adapter
from lora_ffn.training.job import Job
from lora_ffn.training.loop import Trainer, TrainerState

OPTIMIZER = "optimizer.safetensors"
STATE = "state.json"
CHECKSUMS = "checksums.json"


def checkpoint_path(folder: Path, step: int) -> Path:
    return folder / CHECKPOINTS / f"step-{step}"


def saved_steps(folder: Path) -> list[int]:
    """The steps that have a checkpoint, oldest first."""
    names = (re.fullmatch(r"step-(\d+)", path.name) for path in (folder / CHECKPOINTS).glob("*"))
    return sorted(int(name[1]) for name in names if name)


def save_checkpoint(folder: Path, job: Job, trainer: Trainer, record: RunRecord, state: TrainerState) -> None:
    """Write `state`, unless its step is saved already, and only then remove old checkpoints."""
    path = checkpoint_path(folder, len(state.log))
    if path.exists():
        return
    with atomic_write(path.parent) as stage:
        draft = stage / path.name
        write_adapter(draft, job, trainer, record, state.adapter, state.log)
        (draft / OPTIMIZER).write_bytes(save(state.optimizer.tensors))
        (draft / STATE).write_text(json.dumps({"loss_scale": state.loss_scale, "optimizer": state.optimizer.values}))
        (draft / CHECKSUMS).write_text(json.dumps(_checksums(draft)))
    _rotate(folder, state.log, job.config.keep_checkpoints)


def read_checkpoint(path: Path) -> TrainerState:
    with reading(path, "The checkpoint is passed over."):
        stored = parse_json(path / CHECKSUMS)
        if changed := [name for name, checksum in _checksums(path).items() if stored.get(name) != checksum]:
            raise ValueError(f"{changed[0]} does not match its checksum")
    values = parse_json(path / STATE)
    # Read whole, not mapped, so that the files can be removed while the tensors live.
    return TrainerState(
        adapter=load((path / WEIGHTS).read_bytes()),
        optimizer=OptimizerState(load((path / OPTIMIZER).read_bytes()), values.get("optimizer", {})),
        log=parse_log((path / LOG).read_bytes()),
        loss_scale=values["loss_scale"],
    )


def newest_checkpoint(folder: Path) -> TrainerState | None:
    """The newest state that is intact. Damaged ones that are newer are set aside, not deleted."""
    problems: dict[Path, str] = {}
    for step in reversed(saved_steps(folder)):
        try:
            state = read_checkpoint(checkpoint_path(folder, step))
        except LoraFfnError as error:
            problems[checkpoint_path(folder, step)] = str(error)
            continue
        for path, problem in problems.items():
            aside = path.with_name(f"{path.name}.damaged")
            remove(aside)
            with writing(folder):
                path.rename(aside)
            logging.getLogger(__name__).warning("%s Going back to step %d, and keeping %s.", problem, step, aside)
        return state
    if problems:
        raise LoraFfnError(
            f"{next(iter(problems.values()))} No other one is usable. Restore it from a copy, "
            "or pass --overwrite in place of --resume to start again."
        )
    return None


def restore_best(folder: Path, trainer: Trainer) -> int:
    """Give the trainer the adapter with the lowest held-out loss. Returns the step of the one that it now has."""
    last = len(trainer.log)
    best = best_step(trainer.log) or last
    if best != last:
        try:
            trainer.load_adapter(read_checkpoint(checkpoint_path(folder, best)).adapter)
        except LoraFfnError as error:
            logging.getLogger(__name__).warning("%s It was the best; keeping the last step's adapter instead.", error)
            return last
    return best


def _rotate(folder: Path, log: list[Step], keep: int) -> None:
    clear_scratch(folder / CHECKPOINTS)
    steps = saved_steps(folder)
    # Any of the newest may be the one that is resumed, so each keeps the step that was best at its time.
    kept = {*steps[-keep:], *(best_step(log[:step]) for step in steps[-keep:])}
    for step in set(steps) - kept:
        remove(checkpoint_path(folder, step))


def _checksums(path: Path) -> dict[str, int]:
    return {name: zlib.crc32((path / name).read_bytes()) for name in (WEIGHTS, OPTIMIZER, LOG, STATE)}
