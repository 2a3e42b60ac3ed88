"""Time lora_ffn's generation against batched `model.generate`, on the same PEFT model and rows, and compare replies.

python benchmarks/generation.py RUN --data test.csv --rows 128
"""

import argparse
import json
import random
import sys
import time
from itertools import takewhile
from typing import Any

import checkout  # noqa: F401
import torch
from transformers import GenerationConfig

from lora_ffn.config.data import DataOptions
from lora_ffn.data.prepare import read_conversations
from lora_ffn.generation.decode import complete, reply_text
from lora_ffn.loading.target import load
from lora_ffn.process import tune_process


def stock(model: Any, prompts: list[list[int]], stops: list[int], new_tokens: int, batch_size: int) -> list[list[int]]:
    """Left-padded batches of rows of similar length, as a careful user would make them."""
    order = sorted(range(len(prompts)), key=lambda i: len(prompts[i]))
    replies = {}
    for start in range(0, len(order), batch_size):
        batch = order[start : start + batch_size]
        width = len(prompts[batch[-1]])
        ids = [[stops[0]] * (width - len(prompts[i])) + prompts[i] for i in batch]
        mask = [[0] * (width - len(prompts[i])) + [1] * len(prompts[i]) for i in batch]
        output = model.generate(
            input_ids=torch.tensor(ids, device=model.device),
            attention_mask=torch.tensor(mask, device=model.device),
            max_new_tokens=new_tokens,
            eos_token_id=stops,
            pad_token_id=stops[0],
        )
        for i, tokens in zip(batch, output[:, width:].tolist(), strict=True):
            replies[i] = list(takewhile(lambda token: token not in stops, tokens))
    return [replies[i] for i in range(len(prompts))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", help="a run folder; its columns and system prompt apply")
    parser.add_argument("--data", required=True)
    parser.add_argument("--rows", type=int, default=128, help="distinct prompts, drawn at random")
    parser.add_argument("--max-new-tokens", type=int, default=24)
    parser.add_argument("--batch-size", type=int, default=16, help="of model.generate")
    parser.add_argument("--dtype", default="float32", help="replies are only sure to be equal in float32")
    args = parser.parse_args()

    tune_process()
    loaded = load(args.run, dtype=args.dtype)
    model, chat = loaded.model, loaded.chat
    model.get_base_model().generation_config = GenerationConfig()  # greedy, whatever the base suggests
    rows = list(read_conversations(DataOptions(data=[args.data], **chat.options.model_dump())))
    random.Random(0).shuffle(rows)
    answers: dict[tuple[int, ...], str] = {}
    for question in (question for row in rows for question in chat.questions(row)):
        answers.setdefault(tuple(question.prompt_ids), question.reply["content"])
        if len(answers) == args.rows:
            break
    prompts = [list(prompt) for prompt in answers]

    stock(model, [prompts[0][:16]], chat.stop_ids, 2, 1)  # pages the weights in
    start = time.perf_counter()
    ours = complete(model, prompts, chat.stop_ids, max_new_tokens=args.max_new_tokens)
    middle = time.perf_counter()
    theirs = stock(model, prompts, chat.stop_ids, args.max_new_tokens, args.batch_size)
    end = time.perf_counter()

    right = [reply_text(chat.tokenizer, a).strip() == b.strip() for a, b in zip(ours, answers.values(), strict=True)]
    report = {
        "rows": len(prompts),
        "lora_ffn_seconds": round(middle - start, 2),
        "model_generate_seconds": round(end - middle, 2),
        "speedup": round((end - middle) / (middle - start), 2),
        "equal_replies": sum(a == b for a, b in zip(ours, theirs, strict=True)),
        "exact_match": sum(right) / len(right),
    }
    print(json.dumps(report))
    if ours != theirs and args.dtype == "float32":
        sys.exit("The replies differ.")


if __name__ == "__main__":
    main()
