"""Time DPO in lora_ffn beside TRL's DPOTrainer, on the same pairs from the same adapter, reference included.

    python benchmarks/preferences.py --data train.csv --prompt-column text --completion-column category
    python benchmarks/preferences.py --shape smollm2-135m --shared-tokens 500     # needs no network

Each row's reply is the chosen one, and another row's is the rejected one. No pair is seen twice, so every timed step
computes its reference. A supervised run on both sides of the same pairs gives the peak memory to compare with.
"""

import json
import sys
import tempfile
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

import checkout  # noqa: F401
from options import Benchmark, Workload
from pydantic import StringConstraints
from rich.console import Console
from rich.table import Table
from training import ALLOCATOR, execute, prepare

from lora_ffn import LoraFfnError
from lora_ffn.cli.flags import parse


class Preferences(Benchmark):
    """Time DPO in lora_ffn beside TRL's DPOTrainer. --batch-size counts pairs."""

    trl: list[Annotated[str, StringConstraints(pattern=r"^(eager|sdpa):[1-9]\d*$")]] = ["sdpa:1"]  # noqa: RUF012
    """TRL's settings to try, each as attention:pairs a pass. The ratio is to the fastest."""
    lr: float = 5e-5


@dataclass(frozen=True)
class Timing:
    pairs_per_second: float  # leaving out the first step
    peak_memory: int
    losses: list[float]


def write_rows(work: Workload) -> tuple[Path, Path]:
    """The pairs, and each of their sides as a supervised row."""
    chats = [json.loads(line).get("messages") for line in Path(work.rows).read_bytes().splitlines()]
    if not all(chats) or len({chat[-1]["content"] for chat in chats}) < 2:
        raise LoraFfnError("Pairs need chats with at least two different replies.")
    pairs = [
        {
            "prompt": chat[:-1],
            "chosen": chat[-1:],
            "rejected": next(o[-1:] for o in chats[i:] + chats if o[-1] != chat[-1]),
        }
        for i, chat in enumerate(chats)
    ]
    sides = [{"prompt": pair["prompt"], "completion": pair[side]} for pair in pairs for side in ("chosen", "rejected")]
    paths = Path(work.rows).with_name("pairs.jsonl"), Path(work.rows).with_name("sides.jsonl")
    for path, rows in zip(paths, (pairs, sides), strict=True):
        path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return paths


def run_ours(options: Preferences, work: Workload, rows: Path, batch_size: int) -> Timing:
    import lora_ffn

    result = lora_ffn.finetune(
        **{"model": work.model, "data": rows, "init_adapter": work.adapter, "output": rows.with_suffix("")},
        **{"dtype": work.dtype, "batch_size": batch_size, "max_steps": options.steps, "lr": options.lr},
        **{"optimizer": options.optimizer, "schedule": "constant", "shuffle": False, "eval_fraction": 0, "quiet": True},
    )
    speed = options.batch_size * (options.steps - 1) / sum(step.seconds for step in result.steps[1:])
    return Timing(speed, result.peak_memory, [step.loss for step in result.steps])


def run_trl(options: Preferences, work: Workload, rows: Path, setting: str) -> Timing:
    """Without recomputation. It gets rendered text, so that its tokens are ours: a chat would gain a line break."""
    import torch
    from datasets import Dataset
    from peers import DEVICE, load
    from transformers import AutoTokenizer, TrainerCallback
    from trl import DPOConfig, DPOTrainer

    from lora_ffn.model.hardware import peak_memory

    ends, losses = [], []

    class Clock(TrainerCallback):
        def on_log(self, *_: Any, logs: dict[str, Any], **__: Any) -> None:
            if "loss" in logs:
                ends.append(time.perf_counter())
                losses.append(float(logs["loss"]))

    attention, size = setting.split(":")
    tokenizer = AutoTokenizer.from_pretrained(work.model)
    pairs = [
        {side: pair[side][0]["content"] for side in ("chosen", "rejected")}
        | {"prompt": tokenizer.apply_chat_template(pair["prompt"], add_generation_prompt=True, tokenize=False)}
        for pair in map(json.loads, rows.read_bytes().splitlines())
    ]
    config = DPOConfig(
        str(rows.with_name("trl")),
        **{"per_device_train_batch_size": int(size), "gradient_accumulation_steps": options.batch_size // int(size)},
        **{"bf16": work.dtype == "bfloat16", "fp16": work.dtype == "float16", "use_cpu": DEVICE.type == "cpu"},
        **{"learning_rate": options.lr, "lr_scheduler_type": "constant", "max_steps": options.steps},
        **{"gradient_checkpointing": False, "train_sampling_strategy": "sequential", "max_length": None},
        **{"logging_steps": 1, "save_strategy": "no", "report_to": [], "disable_tqdm": True},
    )
    model = load(work, dtype=getattr(torch, work.dtype), attn_implementation=attention)
    data = Dataset.from_list(pairs)
    DPOTrainer(model, args=config, train_dataset=data, processing_class=tokenizer, callbacks=[Clock()]).train()
    return Timing(options.batch_size * (len(ends) - 1) / (ends[-1] - ends[0]), peak_memory(DEVICE), losses)


def child(task: str, options: Preferences, work: Workload | None, folder: Path) -> Any:
    """Do a task in a process of its own, whose peak memory is then its own."""
    job = json.dumps([task, options.model_dump(), work and asdict(work), str(folder)])
    settings = ALLOCATOR if task in options.trl else {"LORA_FFN_CACHE": str(folder / "cache")}
    return json.loads(execute([sys.executable, __file__, "--child", job], settings)[0].splitlines()[-1])


def as_child(task: str, settings: dict[str, Any], workload: dict[str, Any], folder: str) -> Workload | Timing:
    options = Preferences(**settings)
    if task == "prepare":
        return prepare(options, Path(folder))
    pairs, sides = write_rows(work := Workload(**workload))
    if task in options.trl:
        return run_trl(options, work, pairs, task)
    return run_ours(options, work, *((pairs, options.batch_size) if task == "dpo" else (sides, 2 * options.batch_size)))


def main() -> None:
    options = parse(Preferences, sys.argv[1:], "preferences.py")
    if any(options.batch_size % int(setting.partition(":")[2]) for setting in options.trl):
        raise LoraFfnError("The pairs a pass in --trl must divide --batch-size.")
    with tempfile.TemporaryDirectory() as folder:
        work = Workload(**child("prepare", options, None, Path(folder)))
        timings = {task: Timing(**child(task, options, work, Path(folder))) for task in ("dpo", "sft", *options.trl)}
    if options.as_json:
        return print(json.dumps({"workload": asdict(work), "timings": timings}, default=asdict))
    table = Table("", "pairs/s", "peak MiB", "first losses", box=None)
    for task, run in timings.items():
        cells = f"{run.pairs_per_second:.2f}", f"{run.peak_memory / 2**20:,.0f}"
        name = f"TRL dpo, {task}" if task in options.trl else f"lora_ffn {task}"
        table.add_row(name, *cells, " ".join(f"{loss:.4f}" for loss in run.losses[:3]))
    print(f"{work.hardware}, {work.dtype}")
    Console(width=120, markup=False).print(table)
    ours, memory = timings["dpo"], timings["dpo"].peak_memory / timings["sft"].peak_memory - 1
    if best := max((timings[setting].pairs_per_second for setting in options.trl), default=None):
        print(f"{ours.pairs_per_second / best:.2f}x TRL's fastest, with {memory:+.0%} memory over supervised training.")


if __name__ == "__main__":
    try:
        if sys.argv[1:2] == ["--child"]:
            print(json.dumps(asdict(as_child(*json.loads(sys.argv[2])))))
        else:
            main()
    except LoraFfnError as error:
        sys.exit(f"error: {error}")
