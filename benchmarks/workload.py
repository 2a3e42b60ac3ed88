"""Write the model, the first adapter and the rows that all contenders get, and measure the machine's limit."""

import json
import random
import time
from dataclasses import asdict
from itertools import islice, product
from pathlib import Path
from string import ascii_lowercase
from typing import Any

import torch
from options import Benchmark, Workload
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from lora_ffn import LoraFfnError, add_adapters
from lora_ffn.config.data import DataOptions
from lora_ffn.config.model import ModelOptions
from lora_ffn.data.example import Example
from lora_ffn.data.prepare import prepare, read_conversations
from lora_ffn.engine.kernels import matmul
from lora_ffn.engine.tree import tree_size
from lora_ffn.model.hardware import default_device
from lora_ffn.model.layout import find_layout
from lora_ffn.model.load import context_length, load_model, load_tokenizer, resolve_dtype

DIMENSIONS = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size"
SHAPES = {
    "tiny": (64, 128, 2, 4, 2, 2048),
    "smollm2-135m": (576, 1536, 30, 9, 3, 49152),
    "llama-3.2-1b": (2048, 8192, 16, 32, 8, 128256),
    "llama-3-8b": (4096, 14336, 32, 32, 8, 128256),
}


def word_tokenizer() -> Any:
    """A token for each of 2,000 made-up words, so that synthetic rows need no download."""
    words = ["<end>", "system", "user", "assistant", *map("".join, islice(product(ascii_lowercase, repeat=3), 2000))]
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(["<unk>", *words])}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{% for m in messages %}{{ m.role }} {{ m.content }}<end>{% endfor %}"
    template += "{% if add_generation_prompt %}assistant {% endif %}"
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", pad_token="<unk>", chat_template=template)


def synthetic_rows(options: Benchmark, tokenizer: Any, count: int) -> list[dict[str, Any]]:
    rng = random.Random(0)
    pieces = {tokenizer.decode([i]).strip() for i in range(min(len(tokenizer), 4000))}
    words = sorted(w for w in pieces if w.isascii() and w.isalpha() and len(tokenizer.tokenize(f" {w}")) == 1)

    def text(length: float) -> str:
        return " ".join(rng.choices(words, k=max(1, round(length))))

    if not options.prompt_tokens:
        return [{"text": text(options.reply_tokens - 1)} for _ in range(count)]
    system = [{"role": "system", "content": text(options.shared_tokens)}] if options.shared_tokens else []
    turns = [("user", options.prompt_tokens), ("assistant", options.reply_tokens)] * options.turns
    return [
        {"messages": system + [{"role": role, "content": text(n * rng.uniform(0.5, 1.5))} for role, n in turns]}
        for _ in range(count)
    ]


def file_rows(options: Benchmark, count: int) -> list[dict[str, Any]]:
    chats = list(read_conversations(options))
    if len(chats) < count:
        raise LoraFfnError(f"{options.steps} steps need {count} rows, and --data has {len(chats)}. Lower --steps.")
    if options.shuffle:
        random.Random(0).shuffle(chats)
    return [{"text": c.text} if c.text else {"messages": c.messages, "tools": c.tools} for c in chats[:count]]


@torch.no_grad()
def product_rate(d_model: int, d_ff: int, dtype: torch.dtype, device: torch.device) -> float:
    """The best FLOP/s of a product in the FFN's shape, at any of several heights."""
    dtype, best = matmul.compute_dtype(dtype, device), 0.0
    weight = torch.randn(d_ff, d_model, dtype=dtype, device=device)
    for tokens in (512, 1024, 2048) if device.type == "cpu" else (4096, 16384):
        x, y = (torch.randn(tokens, width, dtype=dtype, device=device) for width in (d_model, d_ff))
        for _ in range(5):
            start = time.perf_counter()
            for _ in range(4):
                last = matmul.addmm(y, x, weight.T)
            last[0, 0].item()  # waits for a GPU
            best = max(best, 8 * tokens * d_model * d_ff / (time.perf_counter() - start))
    return best


def needed_flops(model: Any, step: list[Example]) -> int:
    """Each frozen matrix once forward and once backward for each distinct token, and the head for each label."""
    in_layers = sum(p.numel() for layer in find_layout(model).layers for p in layer.parameters() if not p.requires_grad)
    head = model.get_output_embeddings().weight.numel()
    return 4 * (in_layers * tree_size(step) + head * sum(example.label_count for example in step))


def write_workload(options: Benchmark, folder: Path) -> Workload:
    device, source = default_device(), ModelOptions(model=options.model, dtype=options.dtype)
    dtype = resolve_dtype(options.dtype, device)
    tokenizer = word_tokenizer() if options.shape and not options.data else load_tokenizer(source)
    torch.manual_seed(0)
    if options.shape:
        name = str(folder / "model")
        shape = dict(zip(DIMENSIONS.split(), SHAPES[options.shape], strict=True))
        config = LlamaConfig(**shape, max_position_embeddings=8192, tie_word_embeddings=options.shape != "llama-3-8b")
        with device:
            model = AutoModelForCausalLM.from_config(config, dtype=dtype)
        model.save_pretrained(name)
        tokenizer.save_pretrained(name)
    else:
        name, model = options.model, load_model(source, device)
    add_adapters(model, options.strategy, rank=options.rank).save_pretrained(folder / "adapter")

    count = options.steps * options.batch_size
    rows = file_rows(options, count) if options.data else synthetic_rows(options, tokenizer, count)
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    data = DataOptions(data=[str(folder / "rows.jsonl")], eval_fraction=0)
    corpus = prepare(data, tokenizer, context_length=context_length(model.config)).train
    starts = range(0, count, options.batch_size)
    steps = [[e for i in range(start, start + options.batch_size) for e in corpus[i]] for start in starts]
    (folder / "examples.json").write_text(json.dumps(steps, default=asdict), encoding="utf-8")

    tokens = [sum(len(example.input_ids) for example in step) for step in steps]
    ffn = find_layout(model).ffns[0]
    flops = product_rate(ffn.d_model, ffn.d_ff, dtype, device)
    cpu = f"{torch.get_num_threads()} CPU threads with {torch.backends.cpu.get_cpu_capability()}"
    return Workload(
        model=name,
        adapter=str(folder / "adapter"),
        rows=str(folder / "rows.jsonl"),
        examples=str(folder / "examples.json"),
        tokens=tokens,
        dtype=str(dtype).removeprefix("torch."),
        hardware=torch.cuda.get_device_name()
        if device.type == "cuda"
        else cpu
        if device.type == "cpu"
        else str(device),
        flops=flops,
        limit=sum(tokens[1:]) * flops / sum(needed_flops(model, step) for step in steps[1:]),
    )
