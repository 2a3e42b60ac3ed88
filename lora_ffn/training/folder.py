"""Choose, lock and fill a run folder."""

import copy
import re
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout
from safetensors.torch import save

from lora_ffn.cards import is_model_card, model_card
from lora_ffn.config.train import TrainConfig
from lora_ffn.errors import LoraFfnError
from lora_ffn.model.names import renamed, retargeted
from lora_ffn.model.tokenizer_files import TOKENIZER_FILES, write_tokenizer
from lora_ffn.runs import RECORD, RunRecord, is_run, read_run
from lora_ffn.storage import atomic_write, remove, writing
from lora_ffn.training.job import Job
from lora_ffn.training.log import Step, format_log
from lora_ffn.training.loop import Tensors, Trainer
from lora_ffn.training.resume import same_command

RUNS = Path("runs")
LOCK = ".lock"
ADAPTER = "adapter_model.safetensors"
LOG = "metrics.jsonl"
CURVE = "loss.png"
CARD = "README.md"
CHECKPOINTS = "checkpoints"
TENSORBOARD = "tensorboard"
# What a finished run leaves beside run.json, its log and its card. Nothing else there is ever replaced or removed.
PRODUCTS = (ADAPTER, "adapter_config.json", CURVE, *TOKENIZER_FILES)


def locked(folder: Path) -> AbstractContextManager[object]:
    """Create `folder`, check that it is writable, and hold it against other runs until the `with` block ends."""
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        try:
            return FileLock(folder / LOCK, timeout=0).acquire()
        except Timeout:
            raise LoraFfnError(f"Another run is writing to {folder}. Let it end, or choose another --output.") from None


@contextmanager
def claimed(config: TrainConfig) -> Iterator[Path]:
    """Hold the run's folder against other runs. A new one that is still empty afterwards is removed again."""
    if config.resume and config.overwrite:
        raise LoraFfnError("--resume continues a run and --overwrite replaces it. Pass only one of them.")
    folder = Path(config.output).expanduser() if config.output else _default_folder(config)
    new = not (config.output and folder.exists())
    lock = locked(folder)
    try:
        with lock:
            _check_vacant(folder, config)
            yield folder
    finally:
        if new and {path.name for path in folder.glob("*")} <= {LOCK}:
            with suppress(OSError):
                (folder / LOCK).unlink(missing_ok=True)
                folder.rmdir()


def begin_run(folder: Path, record: RunRecord, log: list[Step]) -> None:
    """Make `folder` that of an unfinished run with this log. With an empty log, an earlier run's files all go."""
    if not log:
        remove(folder / CHECKPOINTS)
        remove(folder / TENSORBOARD)
    # run.json comes first: it is what marks the other files as a run's own.
    for name, text in [(RECORD, record.to_json()), (LOG, format_log(log))]:
        with atomic_write(folder) as stage:
            (stage / name).write_text(text, encoding="utf-8")
    for name in PRODUCTS:
        remove(folder / name)
    if is_model_card(folder / CARD):
        remove(folder / CARD)


def append_step(folder: Path, step: Step) -> None:
    with writing(folder), (folder / LOG).open("a", encoding="utf-8") as file:
        file.write(format_log([step]))


def write_adapter(
    folder: Path, job: Job, trainer: Trainer, record: RunRecord, weights: Tensors, log: list[Step]
) -> None:
    """What a checkpoint and a finished run have in common: a stock PEFT folder, the tokenizer, the record and log."""
    peft_config = copy.deepcopy(trainer.model.active_peft_config)
    if job.whole:
        peft_config, weights = retargeted(peft_config, weights, job.whole), renamed(weights, job.whole)
    peft_config.base_model_name_or_path, peft_config.revision = record.base["name"], record.base["revision"]
    peft_config.inference_mode = True
    peft_config.save_pretrained(folder)
    (folder / ADAPTER).write_bytes(save(weights, {"format": "pt"}))  # save_file would let only its owner read it
    write_tokenizer(folder, job.data.tokenizer, record.stop_ids, record.base["name"], record.base["revision"])
    (folder / RECORD).write_text(record.to_json(), encoding="utf-8")
    (folder / LOG).write_text(format_log(log), encoding="utf-8")


def finish_run(folder: Path, job: Job, trainer: Trainer, record: RunRecord, *, curve: bool = True) -> None:
    """Write the trainer's present adapter. The run counts as finished once run.json, which comes last, has results."""
    with atomic_write(folder, last=RECORD) as stage:
        write_adapter(stage, job, trainer, record, trainer.adapter(), trainer.log)
        if curve:
            from lora_ffn.training.curve import draw_curve  # matplotlib is slow to import

            draw_curve(stage / CURVE, trainer.log, record.results.get("eval_loss_before"))
        if not (folder / CARD).exists():  # one that is there now is the user's
            (stage / CARD).write_text(model_card(record), encoding="utf-8")


def _default_folder(config: TrainConfig) -> Path:
    stem = re.sub(r"[^\w.-]+", "-", f"{Path(config.model).name or 'model'}-{config.strategy}")
    taken = {path: int(end) for path in RUNS.glob(f"{stem}-*") if (end := path.name[len(stem) + 1 :]).isdecimal()}
    if config.resume and (runs := list(filter(is_run, taken))):
        # If none has these settings, the latest is chosen, to be refused with the differences.
        return max(runs, key=lambda run: (same_command(config, read_run(run)), taken[run]))
    with writing(RUNS):
        RUNS.mkdir(exist_ok=True)
        folders = (RUNS / f"{stem}-{number}" for number in count(max(taken.values(), default=0) + 1))
        return next(filter(_created, folders))


def _created(folder: Path) -> bool:
    """Of several runs that start together, only one gets each name."""
    with suppress(FileExistsError):
        folder.mkdir()
        return True
    return False


def _check_vacant(folder: Path, config: TrainConfig) -> None:
    if not is_run(folder) or (folder / "config.json").exists():  # the second is a whole model
        names = ("config.json", *PRODUCTS, CARD, LOG, CHECKPOINTS, TENSORBOARD)
        if taken := [name for name in names if (folder / name).exists()]:
            raise LoraFfnError(f"{folder} is not a run folder, and already holds {taken[0]}. Choose another --output.")
        return
    try:
        read_run(folder)
    except LoraFfnError as error:  # another program's run.json does not make the files beside it a run's own
        raise LoraFfnError(f"{error} If it is not a lora_ffn run, choose another --output.") from None
    if not (config.resume or config.overwrite):
        raise LoraFfnError(
            f"{folder} already holds a run. Pass --resume to continue it or --overwrite to replace it, "
            "or choose another --output."
        )
    if config.init_adapter and Path(config.init_adapter).expanduser().resolve().is_relative_to(folder.resolve()):
        raise LoraFfnError(
            f"Writing to {folder} would destroy --init-adapter, which is in it. Choose another --output."
        )
