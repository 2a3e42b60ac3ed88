"""Time GRPO beside TRL's GRPOTrainer without vLLM: completion tokens a second, over whole steps.

    python benchmarks/grpo.py --data gsm8k/train.jsonl --attention sdpa eager --micro-batch 2 8

Each contender runs in a process of its own, on the same prompts and the same kind of adapter, after a warm-up step.
TRL runs once for each combination of its settings, and its fastest counts. docs/rewards.md has the method.
"""

import json
import random
import sys
import tempfile
import time
from itertools import product
from pathlib import Path
from typing import Any, Literal

import checkout
from pydantic import Field, PositiveInt
from training import ALLOCATOR, execute

from lora_ffn import LoraFfnError
from lora_ffn.cli.flags import parse
from lora_ffn.config.data import FormatOptions, SourceOptions
from lora_ffn.config.model import AdapterOptions, Dtype, ModelOptions

Row = dict[str, Any]


class Benchmark(FormatOptions, SourceOptions):
    """Time GRPO beside TRL's GRPOTrainer without vLLM."""

    model: str = ModelOptions().model
    dtype: Dtype = "auto"
    batch_size: PositiveInt = 4
    """Prompts in a step."""
    generations: int = Field(default=8, ge=2)
    max_new_tokens: PositiveInt = 64
    steps: PositiveInt = 1
    """The timed steps."""
    attention: list[Literal["sdpa", "eager"]] = Field(default=["sdpa"])
    """TRL's attention."""
    micro_batch: list[PositiveInt] = Field(default=[4])
    """TRL's replies in one training pass."""
    generation: list[Literal["dynamic", "static", "continuous"]] = Field(default=["dynamic"])
    """TRL's cache, or transformers' continuous batching."""


def checksum(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """Differs in nearly every group and favours no kind of reply, so no trainer skips a pass or changes its lengths."""
    return [sum(ids) % 101 / 100 for ids in completion_ids]


def prompts(options: Benchmark) -> list[Row]:
    """Drawn at random: the warm-up step's, then the timed ones."""
    from lora_ffn.data.prepare import read_conversations

    rows = [{"prompt": row.prompt} for row in read_conversations(options, need_replies=False)]
    return random.Random(0).sample(rows, options.batch_size * (options.steps + 1))


def time_ours(options: Benchmark, folder: str) -> tuple[float, float]:
    from lora_ffn.process import tune_process

    tune_process()
    from lora_ffn import finetune

    steps = finetune(
        **options.model_dump(include={"model", "dtype", "batch_size", "generations", "max_new_tokens"}),
        **{"data": prompts(options), "reward": checksum, "max_steps": options.steps + 1, "lr": 1e-5},
        **{"shuffle": False, "eval_fraction": 0, "output": Path(folder, "run"), "quiet": True},
    ).steps[1:]
    assert not any(step.metrics["equal_groups"] for step in steps), "a group cost no backward pass"
    return sum(step.metrics["completion_tokens"] for step in steps), sum(step.seconds for step in steps)


def time_trl(options: Benchmark, folder: str, attention: str, micro_batch: int, generation: str) -> tuple[float, float]:
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    from lora_ffn.model.hardware import default_device
    from lora_ffn.model.load import resolve_dtype

    device, adapter, rows = default_device(), AdapterOptions(), prompts(options)
    dtype, lengths, marks = resolve_dtype(options.dtype, device), list[int](), list[float]()

    def counted(completion_ids: list[list[int]], **_: Any) -> list[float]:
        lengths.extend(map(len, completion_ids))
        return checksum(completion_ids)

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            if device.type == "cuda":
                torch.cuda.synchronize()
            marks.append(time.perf_counter())

        on_train_begin = on_step_end

    def train(rows: list[Row], steps: int, generations: int, tokens: int) -> None:
        lengths.clear()
        marks.clear()
        config = GRPOConfig(
            folder,
            **{"num_generations": generations, "max_completion_length": tokens, "shuffle_dataset": False},
            **{"max_steps": steps, "learning_rate": 1e-5, "gradient_checkpointing": False},
            **{"bf16": dtype == torch.bfloat16, "use_cpu": device.type == "cpu"},
            **{"save_strategy": "no", "report_to": [], "disable_tqdm": True},
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=len(rows) // steps * generations // micro_batch,
            model_init_kwargs={"dtype": dtype, "attn_implementation": attention},
            cache_implementation="static" if generation == "static" else None,
            use_transformers_continuous_batching=generation == "continuous",
        )
        lora = LoraConfig(
            r=adapter.rank, lora_alpha=adapter.alpha, target_modules=["gate_proj", "up_proj"], task_type="CAUSAL_LM"
        )
        GRPOTrainer(
            options.model, counted, config, Dataset.from_list(rows), peft_config=lora, callbacks=[Clock()]
        ).train()

    train(rows[:1], 1, max(2, micro_batch), 4)  # a whole step would double the time that the benchmark takes
    train(rows[options.batch_size :], options.steps, options.generations, options.max_new_tokens)
    return sum(lengths), marks[-1] - marks[0]


def main() -> None:
    if sys.argv[1:2] == ["--child"]:
        values, settings = json.loads(sys.argv[2])
        with tempfile.TemporaryDirectory() as folder:
            options = Benchmark(**values)
            print(json.dumps(time_trl(options, folder, *settings) if settings else time_ours(options, folder)))
        return
    options, speeds = parse(Benchmark, sys.argv[1:], "grpo.py"), []
    if any(options.batch_size * options.generations % size for size in options.micro_batch):
        raise LoraFfnError("TRL needs each --micro-batch to divide --batch-size times --generations.")
    for settings in [(), *product(options.attention, options.micro_batch, options.generation)]:
        job = json.dumps([options.model_dump(), settings])
        stdout, _ = execute([sys.executable, __file__, "--child", job], ALLOCATOR if settings else {})
        tokens, seconds = json.loads(stdout.splitlines()[-1])
        speeds.append(tokens / seconds)
        name = "TRL ({}, {} a pass, {})".format(*settings) if settings else "lora_ffn"
        print(f"{name:<36}{tokens:>7,} completion tokens in {seconds:6.1f} s: {speeds[-1]:8,.1f} a second", flush=True)
    print(f"lora_ffn is {speeds[0] / max(speeds[1:]):.1f}x as fast as TRL's fastest.")


if __name__ == "__main__":
    checkout.run(main)
