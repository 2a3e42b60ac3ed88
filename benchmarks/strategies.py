"""Which matrices should LoRA adapt? A study in stages, each of which is useful alone.

    python benchmarks/strategies.py --data FOLDER          # runs what the results file lacks, then reports
    python benchmarks/strategies.py --data FOLDER --time   # times the steps, on an idle machine
    python benchmarks/strategies.py                        # only reports: the tables and the picture

FOLDER holds the data sets of docs/performance.md. Each finished trial is added to the results file, and nothing else
is needed to continue, on any machine. On several cores, start the command once for each, with OMP_NUM_THREADS=1.

The plan, fixed before the first run
------------------------------------
Strategies  All seven, at ranks that give equal numbers of trainable parameters, to within 2% on the SmolLM2 models.
Tasks       Generation (E2E), classification (Banking77, with no list of labels in the prompt) and reasoning (GSM8K).
Seeds       Three in every stage. A seed draws the adapter's start, and the training rows, which all strategies share.
Training    lora_ffn's defaults and a scale of 2, in float32, for the steps and batch sizes in `TASKS` and `STAGES`.
Measure     The loss a reply token, on fixed rows of the task's test file, one for each prompt. Also the drift on
            general text and, for the first two stages, the seconds of a step in a run of their own.
Stages      equal-parameters   The seven on each task, on the 135M model.
            equal-rank         full, gate_up and minimal at one rank, likewise.
            tuned              The seven on E2E, each at the rate that validation rows choose on the first seed.
            adamw              The same with AdamW, for gate_up, down, attention and all_linear.
            360m               On the task where gate_up against down is closest for its interval: those two, and the
                               best of the other five.
            1.7b               gate_up against down on a shorter Banking77 run.
Claims      Each table has the paired 95% intervals of `compare`, over seeds and rows, which hold for all its pairs
            at once. A strategy is better than another where their interval excludes 0, the same where it lies within
            2% of gate_up's loss, and otherwise the call is open. A claim names its task unless it holds on all three.
            The ranking survives tuning, AdamW or a larger model if no call of the first stage is reversed there, and
            is confirmed only where the call is made again. No seed or row is added after looking.
Limits      The runs are short, so they show what a strategy learns from 96 to 640 rows, not its capacity.
            Three changes came after the first run, and the trials that they touched were discarded. `all_linear` did
            badly on E2E, so the default rate was made to fall with the number of adapted matrices. The default
            optimizer gained its scaling of outputs, tuned with gate_up alone. `down` drifted far, so the optimizer's
            whitening came to count a row's first token in full. All were checked on rows of the training files.
            The intervals of drift and seconds, on their logarithms, were added halfway. The plan had only ranges.
Cost        In training tokens of the 135M model, the stages are estimated at 1.5, 0.4, 0.7, 0.4, 0.6 and 0.7 million:
            three hours at 400 a second.
"""

import hashlib
import json
import logging
import platform
import random
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import checkout
from filelock import FileLock, Timeout
from pydantic import PositiveInt
from strategy_report import REFERENCE, Table, draw, markdown
from strategy_results import Optimizer, Outcome, Results, Run, add_result, add_seconds, read_results, read_seconds
from strategy_seconds import step_seconds

import lora_ffn
from lora_ffn.cli.flags import parse
from lora_ffn.config.base import Options
from lora_ffn.config.data import DataOptions
from lora_ffn.process import tune_process

SMALL, MEDIUM, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B"))
RANKS = {"gate_up": 12, "down": 24, "attention": 13, "all_linear": 5, "full": 8, "minimal": 24, "minimal_up": 24}
MUON_FACTORS = (0.5, 1, 2)  # of the default rate
ADAMW_LRS = (1.5e-3, 3e-3, 6e-3, 1.2e-2)


@dataclass(frozen=True)
class Task:
    train: str
    test: str
    columns: tuple[str, str]
    steps: int
    batch_size: int
    test_rows: int
    validation_rows: int = 0


TASKS = {
    "e2e": Task("e2e/dev.csv", "e2e/test.csv", ("mr", "ref"), 30, 8, test_rows=128, validation_rows=32),
    "banking77": Task("banking77/train.csv", "banking77/test.csv", ("text", "category"), 40, 16, test_rows=256),
    "gsm8k": Task("gsm8k/train.jsonl", "gsm8k/test.jsonl", ("question", "answer"), 24, 4, test_rows=48),
}


@dataclass(frozen=True)
class Stage:
    tasks: tuple[str, ...]
    """Empty: the closest call of the first stage."""
    ranks: dict[str, int]
    seeds: int = 3
    model: str = SMALL
    optimizer: Optimizer = "muon"
    tuned: bool = False
    size: tuple[int, int] | None = None
    """Steps and batch size, in place of the task's."""


FIRST = "equal-parameters"
TIMED = (FIRST, "equal-rank")
PREMISE = {name: RANKS[name] for name in ("gate_up", "down")}
STAGES = {
    FIRST: Stage(tuple(TASKS), RANKS),
    "equal-rank": Stage(tuple(TASKS), dict.fromkeys(("gate_up", "full", "minimal"), RANKS["gate_up"])),
    "tuned": Stage(("e2e",), RANKS, tuned=True),
    "adamw": Stage(
        ("e2e",), {name: RANKS[name] for name in (*PREMISE, "attention", "all_linear")}, optimizer="adamw", tuned=True
    ),
    "360m": Stage((), PREMISE, model=MEDIUM),
    "1.7b": Stage(("banking77",), PREMISE, model=LARGE, size=(20, 8)),
}


class Benchmark(Options):
    """Run the study of which matrices to adapt, or report what it has found so far."""

    data: str | None = None
    """The folder that holds e2e/, banking77/ and gsm8k/. Without it nothing runs."""
    stages: list[str] = list(STAGES)  # noqa: RUF012
    """Run only these. tuned and 360m need the first."""
    time: bool = False
    """Time the adapters of the first two stages, in place of any trial."""
    trials: PositiveInt | None = None
    """Stop after this many."""
    results: str = str(Path(checkout.ROOT, "benchmarks", "results", "strategies.jsonl"))
    """The tables and the picture are written beside it."""


def tables(name: str, results: Results) -> list[Table]:
    """A stage's table for each task, with the runs that it needs. Empty while the choice of them must wait."""
    stage = STAGES[name]
    if not stage.tasks:
        first = tables(FIRST, results)
        if not all(table.is_complete for table in first):
            return []
        closest = min(first, key=lambda table: table.clarity("down"))
        third = min(sorted(RANKS.keys() - stage.ranks.keys()), key=closest.loss)
        stage = replace(stage, tasks=(closest.task,), ranks=stage.ranks | {third: RANKS[third]})

    def runs(task: str) -> Iterator[Run]:
        steps, batch_size = stage.size or (TASKS[task].steps, TASKS[task].batch_size)
        for seed in range(stage.seeds):  # outermost, so that an unfinished table has whole seeds
            for strategy, rank in stage.ranks.items():
                yield Run(stage.model, task, steps, batch_size, stage.optimizer, stage.tuned, strategy, rank, seed)

    return [Table(name, task, list(runs(task)), results) for task in stage.tasks]


def rates(run: Run, results: Results) -> list[float] | None:
    """Those to try: none for the default, and None while that waits for another run. The first seed chooses."""
    if not run.tuned:
        return []
    if run.seed == 0 and run.optimizer == "adamw":
        return list(ADAMW_LRS)
    earlier = results.get(replace(run, seed=0, tuned=run.seed > 0))
    if earlier is None or earlier.lr is None:
        return None
    return [earlier.lr] if run.seed else [earlier.lr * factor for factor in MUON_FACTORS]


def repeated(run: Run, lrs: list[float], results: Results) -> Outcome | None:
    """Where tuning chose the default rate, a later seed's trial is the one that the first stage ran."""
    untuned = results.get(replace(run, tuned=False))
    return untuned if untuned and lrs == [untuned.lr] else None


@cache
def task_files(name: str, data: Path, scratch: Path) -> tuple[Path, Path, str]:
    """The training and held-out rows as chats, and a digest by which another machine knows them."""
    from lora_ffn.data.prepare import read_conversations

    task, digest = TASKS[name], hashlib.sha256()

    def read(file: str) -> list[Any]:
        options = DataOptions(data=[str(data / file)], prompt_column=task.columns[0], completion_column=task.columns[1])
        return [conversation.messages for conversation in read_conversations(options)]

    def write(file: str, chats: list[Any]) -> Path:
        digest.update(lines := "".join(json.dumps({"messages": chat}) + "\n" for chat in chats).encode())
        (scratch / file).write_bytes(lines)
        return scratch / file

    train, test = read(task.train), read(task.test)
    random.Random(0).shuffle(test)
    trained = {chat[0]["content"] for chat in train}
    distinct = {chat[0]["content"]: chat for chat in test if chat[0]["content"] not in trained}
    held_out = list(distinct.values())[: task.test_rows + task.validation_rows]
    return write(f"{name}-train.jsonl", train), write(f"{name}-test.jsonl", held_out), digest.hexdigest()[:12]


def measure(run: Run, lrs: list[float], data: Path, scratch: Path, results: Results) -> Outcome:
    import torch

    from lora_ffn.model.hardware import default_device
    from lora_ffn.training.loop import Diverged

    train, held_out, digest = task_files(run.task, data, scratch)
    if any(other.task == run.task and outcome.data != digest for other, outcome in results.items()):
        raise lora_ffn.LoraFfnError(f"The {run.task} rows in {data} differ from those of the stored results.")
    machine = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()} x{torch.get_num_threads()}"
    machine = torch.cuda.get_device_name() if default_device().type == "cuda" else machine
    try:
        study = lora_ffn.compare(
            **{"model": run.model, "dtype": "float32", "optimizer": run.optimizer, "lrs": lrs, "seeds": run.seed},
            **{"strategies": run.strategy, "rank": run.rank, "alpha": 2 * run.rank},
            **{"data": train, "eval_data": held_out, "split_seed": 0, "choose_rows": TASKS[run.task].validation_rows},
            **{"max_steps": run.steps, "batch_size": run.batch_size, "samples": 0, "quiet": True},
            **{"output": scratch / "study", "overwrite": True},
        )
    except Diverged:
        return Outcome(digest, machine)
    variant, [trial] = study.recommended, study.recommended.scored
    return Outcome(
        digest,
        machine,
        lr=variant.lr,
        at_edge=len(lrs) > 1 and variant.lr in (min(lrs), max(lrs)),
        trainable=variant.trainable,
        drift=None if trial.drift is None else float(f"{trial.drift:.4g}"),
        rows=[round(1000 * loss) for loss in trial.row_scores["loss"]],
    )


def run_stages(options: Benchmark, data: Path, scratch: Path) -> None:
    """Processes on one machine share the runs through locks, which a killed one does not keep."""
    path, done = Path(options.results), 0
    locks = path.with_name(f".{path.stem}.locks")
    while done != options.trials:
        results, taken = read_results(path), False
        runs = [run for name in options.stages for table in tables(name, results) for run in table.runs]
        for run in runs:
            if run in results or (lrs := rates(run, results)) is None:
                continue
            taken = True
            with suppress(Timeout), FileLock(locks / hashlib.sha256(repr(run).encode()).hexdigest()[:16], timeout=0):
                if run not in read_results(path):
                    outcome = repeated(run, lrs, results) or measure(run, lrs, data, scratch, results)
                    with FileLock(locks / "results"):
                        add_result(path, run, outcome)
                    print(f"{run}: loss {outcome.loss:.4f}", flush=True)
                    done += 1
                break
        else:
            if not taken:
                return
            time.sleep(5)


def time_steps(options: Benchmark, data: Path, scratch: Path) -> None:
    for task in TASKS:
        runs = [run for name in TIMED for table in tables(name, {}) if table.task == task for run in table.runs]
        add_seconds(Path(options.results), task, step_seconds(runs, task_files(task, data, scratch)[0]))


def main(arguments: list[str]) -> None:
    options = parse(Benchmark, arguments, "strategies.py")
    if unknown := [name for name in options.stages if name not in STAGES]:
        raise lora_ffn.LoraFfnError(f'There is no stage "{unknown[0]}". Choose from {", ".join(STAGES)}.')
    if options.data:
        logging.getLogger("lora_ffn.studies").setLevel(logging.ERROR)  # each trial is a study with one seed
        with tempfile.TemporaryDirectory() as scratch:
            (time_steps if options.time else run_stages)(options, Path(options.data), Path(scratch))
    path = Path(options.results)
    results, seconds = read_results(path), read_seconds(path)
    found = [table for name in STAGES for table in tables(name, results)]
    found = [replace(own, seconds=seconds.get(own.task, {})) if own.stage in TIMED else own for own in found]
    text = "\n".join(map(markdown, found))
    print(text)
    ready = [table for table in found if REFERENCE in table.compared]
    if ready:
        path.with_suffix(".md").write_text(text, encoding="utf-8")
    if first := [table for table in ready if table.stage == FIRST]:
        draw(first, [table for table in ready if table.stage == "equal-rank"], path.with_suffix(".png"))


if __name__ == "__main__":
    tune_process()
    try:
        main(sys.argv[1:])
    except lora_ffn.LoraFfnError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Stopped. Repeat the command to continue.")
