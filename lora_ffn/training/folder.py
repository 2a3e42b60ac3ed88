"""Choose and fill a run folder."""

import copy
import logging
import re
from contextlib import AbstractContextManager
from pathlib import Path

from lora_ffn.adapters.names import renamed, retargeted
from lora_ffn.config.train import TrainConfig
from lora_ffn.errors import LoraFfnError
from lora_ffn.model.tokenizer_files import TOKENIZER_FILES, write_tokenizer
from lora_ffn.outputs.folders import FolderKind, claimed_output, numbered_folders
from lora_ffn.outputs.inputs import check_inputs_survive
from lora_ffn.runs.cards import CARD, has_unedited_card, model_card
from lora_ffn.runs.curve import draw_curve  # not later: importing matplotlib keeps the callers' locals, and the model
from lora_ffn.runs.integrity import weights_file
from lora_ffn.runs.log import Step, format_log
from lora_ffn.runs.record import CHECKPOINTS, CURVE, LOG, RECORD, WEIGHTS, RunRecord, is_run, read_run
from lora_ffn.runs.rollouts import ROLLOUTS
from lora_ffn.storage import atomic_write, remove, writing
from lora_ffn.training.job import Job
from lora_ffn.training.loop import Tensors, Trainer
from lora_ffn.training.resume import same_command

TENSORBOARD = "tensorboard"
# What a finished run leaves beside run.json, its log and its card. Nothing else there is ever replaced or removed.
PRODUCTS = (WEIGHTS, "adapter_config.json", CURVE, *TOKENIZER_FILES)


def claimed_run(config: TrainConfig) -> AbstractContextManager[Path]:
    stem = re.sub(r"[^\w.-]+", "-", f"{Path(config.model).name or 'model'}-{config.strategy}")

    def latest() -> Path | None:
        numbers = numbered_folders(stem)
        # If none has these settings, the latest is chosen, to be refused with the differences.
        runs = filter(is_run, numbers)
        return max(runs, key=lambda run: (same_command(config, read_run(run)), numbers[run]), default=None)

    kind = FolderKind("run", _holds_run, ("config.json", *PRODUCTS, CARD, LOG, ROLLOUTS, CHECKPOINTS, TENSORBOARD))
    return claimed_output(config, kind, stem, latest)


def check_replaceable(folder: Path, config: TrainConfig) -> None:
    """Refuse a run that would replace what it reads."""
    names = [RECORD, LOG, ROLLOUTS, CHECKPOINTS, TENSORBOARD, *PRODUCTS, *([CARD] if has_unedited_card(folder) else [])]
    check_inputs_survive([folder / name for name in names], "--output", config)


def begin_run(folder: Path, record: RunRecord, log: list[Step]) -> None:
    """Make `folder` that of an unfinished run with this log. With an empty log, an earlier run's files all go."""
    if has_unedited_card(folder):  # while the record that it was made from is still there
        remove(folder / CARD)
    elif (folder / CARD).exists() and not log:
        logging.getLogger(__name__).warning("%s is yours or was edited, so it is kept as it is.", folder / CARD)
    if not log:
        remove(folder / CHECKPOINTS)
        remove(folder / TENSORBOARD)
    with atomic_write(folder, last=LOG) as stage:  # run.json comes first: it marks the other files as a run's own
        record.write(stage)
        (stage / LOG).write_text(format_log(log), encoding="utf-8")
    for name in PRODUCTS:
        remove(folder / name)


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
    (folder / WEIGHTS).write_bytes(weights_file(weights))
    write_tokenizer(folder, job.data.tokenizer, record.stop_ids, record.base["name"], record.base["revision"])
    record.write(folder)
    (folder / LOG).write_text(format_log(log), encoding="utf-8")


def finish_run(folder: Path, job: Job, trainer: Trainer, record: RunRecord, *, curve: bool = True) -> None:
    """Write the trainer's present adapter. The run counts as finished once run.json, which comes last, has results."""
    with atomic_write(folder, last=RECORD) as stage:
        write_adapter(stage, job, trainer, record, trainer.adapter(), trainer.log)
        if curve:
            draw_curve(stage / CURVE, trainer.log, record.results["held_out_before"])
        if not (folder / CARD).exists():  # one that is there now is the user's
            (stage / CARD).write_text(model_card(record), encoding="utf-8")


def _holds_run(folder: Path) -> bool:
    if not is_run(folder) or (folder / "config.json").exists():  # the second is a whole model
        return False
    try:
        read_run(folder)
    except LoraFfnError as error:  # another program's run.json does not make the files beside it a run's own
        raise LoraFfnError(f"{error} If it is not a lora_ffn run, choose another --output.") from None
    return True
