"""Time lora_ffn beside an expert's PEFT loop and TRL, on the same rows from the same adapter.

    python benchmarks/training.py --data train.jsonl
    python benchmarks/training.py --shape llama-3.2-1b --shared-tokens 500     # needs no network

Each contender runs in a process of its own, in turn. docs/performance.md has the method.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass
from functools import partial
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from statistics import median

import checkout
from options import Benchmark, Peers, Workload
from rich.console import Console
from rich.table import Table

from lora_ffn import LoraFfnError
from lora_ffn.cli.flags import parse

HERE = Path(__file__).parent
# The peers get the allocator settings that lora_ffn gives itself.
ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(2**32), "MALLOC_TRIM_THRESHOLD_": str(2**33), "THP_MEM_ALLOC_ENABLE": "1"}


@dataclass(frozen=True)
class Timing:
    tokens_per_second: float  # the examples' own tokens, leaving out the first step
    peak_memory: int
    process_seconds: float
    losses: list[float]


def execute(command: list[str], env: dict[str, str]) -> tuple[str, float]:
    start = time.perf_counter()
    done = subprocess.run(command, env=os.environ | env, capture_output=True, encoding="utf-8")
    if done.returncode:
        raise LoraFfnError(f"{' '.join(command)} failed:\n{done.stderr[-2000:]}")
    return done.stdout, time.perf_counter() - start


def changes(further: str) -> dict[str, str]:
    return {name: value for name, _, value in (pair.partition("=") for pair in further.split())}


def time_ours(further: str, options: Benchmark, work: Workload, output: Path) -> Timing:
    settings = {
        **{"model": work.model, "data": work.rows, "init_adapter": work.adapter, "output": str(output)},
        **{"dtype": options.dtype, "batch_size": options.batch_size, "max_steps": options.steps, "lr": options.lr},
        **{"optimizer": options.optimizer, "schedule": "constant", "warmup_steps": 0},
        **{"shuffle": False, "eval_fraction": 0},
        **changes(further),
    }
    config = output.with_suffix(".yaml")
    config.write_text(json.dumps(settings), encoding="utf-8")
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes", "1"]
    command = [*launch, str(HERE.parent / "recipes" / "finetune.py"), "--config", str(config)]
    _, seconds = execute(command, {"LORA_FFN_CACHE": f"{output}-cache"})
    log = [json.loads(line) for line in (output / "metrics.jsonl").read_bytes().splitlines()]
    assert [step["tokens"] for step in log] == work.tokens, "lora_ffn and the peers got different rows"
    speed = sum(work.tokens[1:]) / sum(step["seconds"] for step in log[1:])
    peak = json.loads((output / "run.json").read_bytes())["results"]["peak_memory"]
    return Timing(speed, peak, seconds, [step["loss"] for step in log])


def time_peer(peer: str, settings: Peers, options: Benchmark, work: Workload, output: Path) -> Timing:
    job = json.dumps([peer, options.model_dump() | settings.model_dump(), asdict(work), str(output)])
    stdout, seconds = execute([sys.executable, str(HERE / "peers.py"), job], {} if peer == "trl-default" else ALLOCATOR)
    ends, losses, peak = json.loads(stdout.splitlines()[-1])
    return Timing(sum(work.tokens[1:]) / (ends[-1] - ends[0]), peak, seconds, losses)


def prepare(options: Benchmark, folder: Path) -> Workload:
    from workload import write_workload

    return write_workload(options, folder)


def report(work: Workload, timings: dict[str, list[Timing]]) -> None:
    columns = "", "tokens/s", "range", "the first is", "of limit", "peak MiB", "process s", "first losses"
    table = Table(*columns, box=None)
    ours = median(run.tokens_per_second for run in next(iter(timings.values())))
    for name, runs in timings.items():
        speeds = [run.tokens_per_second for run in runs]
        table.add_row(
            name,
            f"{median(speeds):,.0f}",
            f"{min(speeds):,.0f}-{max(speeds):,.0f}",
            f"{ours / median(speeds):.2f}x",
            f"{median(speeds) / work.limit:.0%}",
            f"{max(run.peak_memory for run in runs) / 2**20:,.0f}",
            f"{median(run.process_seconds for run in runs):.1f}",
            " ".join(f"{loss:.4f}" for loss in runs[0].losses[:3]),
        )
    print(f"{work.hardware}, {work.dtype}: products run at {work.flops / 1e9:,.0f} GFLOP/s,")
    print(f"so the frozen products that these rows need would allow {work.limit:,.0f} tokens a second.")
    Console(width=160, markup=False).print(table)


def main() -> None:
    options = parse(Benchmark, sys.argv[1:], "training.py")
    theirs = {further: Peers.part_of(options, **changes(further)) for further in options.theirs}
    with tempfile.TemporaryDirectory() as folder:
        # A child inherits its parent's peak memory, so this process never holds torch or a model.
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            work = pool.submit(prepare, options, Path(folder)).result()
        contenders = {f"lora_ffn {further}".strip(): partial(time_ours, further) for further in options.ours}
        for peer, (further, settings) in product(options.peers, theirs.items()):
            contenders[f"{peer} {further}".strip()] = partial(time_peer, peer, settings)
        timings: dict[str, list[Timing]] = {name: [] for name in contenders}
        for repeat in range(options.repeats):
            for index, (name, contender) in enumerate(contenders.items()):
                print(f"round {repeat + 1} of {options.repeats}: {name}", file=sys.stderr)
                timings[name].append(contender(options, work, Path(folder, f"{index}-{repeat}")))
    if options.as_json:
        print(json.dumps({"workload": asdict(work), "timings": timings}, default=asdict))
    else:
        report(work, timings)


if __name__ == "__main__":
    checkout.run(main)
