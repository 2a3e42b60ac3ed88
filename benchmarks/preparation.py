"""Time the preparation of synthetic chats: lora_ffn cold, lora_ffn from its cache, and TRL's SFTTrainer.

    python benchmarks/preparation.py --rows 100000
    python benchmarks/preparation.py --rows 1000000 --no-trl

Each runs in a process of its own, from the JSONL file to labelled tokens on disk, with imports and the loading of
the tokenizer left out of the time. Peak memory is that of the whole process. It needs the benchmark extra.
"""

import argparse
import json
import os
import random
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import checkout  # noqa: F401

SYLLABLES = ("ba", "con", "de", "er", "ing", "li", "ment", "or", "pro", "re", "sta", "tion", "un", "ver")
COMMON = "the of and to in is that for it with as was on be at by this from or have not are but what can how you"


def write_chats(path: Path, rows: int) -> None:
    """Chats of one to three turns. No message repeats, so nothing is gained by tokenizing a text only once."""
    rng = random.Random(0)
    words = COMMON.split() * 150 + ["".join(rng.choices(SYLLABLES, k=rng.randint(1, 3))) for _ in range(2000)]
    with path.open("w", encoding="utf-8") as file:
        for _ in range(rows):
            messages = [
                {"role": role, "content": " ".join(rng.choices(words, k=rng.randint(low, high))).capitalize() + "."}
                for _ in range(rng.randint(1, 3))
                for role, low, high in (("user", 8, 30), ("assistant", 15, 70))
            ]
            file.write(json.dumps({"messages": messages}) + "\n")


def ours(tokenizer: Any, path: Path) -> tuple[float, int]:
    from lora_ffn.config.data import DataOptions
    from lora_ffn.data.prepare import prepare

    os.environ["LORA_FFN_CACHE"] = str(path.parent / "ours")
    start = time.perf_counter()
    data = prepare(DataOptions(data=[str(path)]), tokenizer, context_length=8192)
    return time.perf_counter() - start, int(data.all_rows.label_counts.sum())


def trl(tokenizer: Any, path: Path) -> tuple[float, int]:
    import datasets
    from transformers import LlamaConfig, LlamaForCausalLM
    from trl import SFTConfig, SFTTrainer

    datasets.disable_progress_bars()
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **shape))  # the trainer insists on one
    config = SFTConfig(str(path.parent / "trl"), assistant_only_loss=True, max_length=8192, use_cpu=True, report_to=[])
    start = time.perf_counter()
    rows = datasets.load_dataset("json", data_files=str(path), split="train", cache_dir=str(path.parent / "trl"))
    trainer = SFTTrainer(model, args=config, train_dataset=rows, processing_class=tokenizer)
    seconds = time.perf_counter() - start
    batches = trainer.train_dataset.select_columns("labels").iter(1000)
    return seconds, sum(len(labels) - labels.count(-100) for batch in batches for labels in batch["labels"])


def measure(peer: Callable[[Any, Path], tuple[float, int]], model: str, path: Path) -> dict[str, float]:
    from transformers import AutoTokenizer

    from lora_ffn.model.hardware import peak_memory

    seconds, learned = peer(AutoTokenizer.from_pretrained(model), path)
    return {"seconds": round(seconds, 2), "peak_mb": peak_memory("cpu") // 2**20, "learned_tokens": learned}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="whose tokenizer to use")
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--trl", action=argparse.BooleanOptionalAction, default=True)
    args = parser.parse_args()
    results: dict[str, Any] = {"rows": args.rows}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "chats.jsonl"
        write_chats(path, args.rows)
        for name, peer in {"cold": ours, "cached": ours, **({"trl": trl} if args.trl else {})}.items():
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                results[name] = process.submit(measure, peer, args.model, path).result()
    if args.trl:
        results["times_trl"] = round(results["trl"]["seconds"] / results["cold"]["seconds"], 2)
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
