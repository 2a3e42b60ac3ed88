"""What a user would run instead of lora_ffn. training.py starts this once for each peer.

peft-loop    an expert's own loop: no padding, no recomputation, logits on labelled positions only, fused AdamW
peft-liger   that loop with Liger's kernels for RMSNorm, RoPE, SwiGLU and the cross-entropy
trl-tuned    TRL's SFTTrainer without recomputation, with its micro-batch and attention chosen
trl-default  TRL's SFTTrainer as it comes, except that it gets 16 bits only where the hardware has them
"""

import json
import sys
import time
from collections.abc import Callable
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from options import Benchmark, Workload
from peft import PeftModel
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer, TrainerCallback

from lora_ffn.data.example import IGNORE
from lora_ffn.engine.attention.varlen import flash_attention
from lora_ffn.model.hardware import default_device, peak_memory

Rows = list[dict[str, list[int]]]
DEVICE = default_device()


def load(work: Workload, **settings: Any) -> Any:
    model = AutoModelForCausalLM.from_pretrained(work.model, **settings).to(DEVICE)
    return PeftModel.from_pretrained(model, work.adapter, is_trainable=True).train()


def packs(rows: Rows, budget: int) -> list[Rows]:
    packed: list[Rows] = []
    for row in rows:
        if not packed or sum(len(other["input_ids"]) for other in [*packed[-1], row]) > budget:
            packed.append([])
        packed[-1].append(row)
    return packed


def packed_attention(_: Any, *states: Any, packing: tuple[Any, int], scaling: float, **__: Any) -> tuple[Any, None]:
    """What flash_attention_2 does with packed rows, through PyTorch's copy of its kernel."""
    (edges, longest), (query, key, value) = packing, (x.squeeze(0).transpose(0, 1) for x in states[:3])
    return flash_attention(query, key, value, edges, edges, longest, longest, scale=scaling)[None], None


AttentionInterface.register("varlen", packed_attention)


def peft_loop(
    options: Benchmark, work: Workload, steps: list[Rows], log: Callable[[float], None], liger: bool = False
) -> Any:
    dtype, cross_entropy = getattr(torch, work.dtype), torch.nn.functional.cross_entropy
    if liger:
        from liger_kernel.transformers import apply_liger_kernel_to_llama
        from liger_kernel.transformers.functional import liger_cross_entropy as cross_entropy  # type: ignore[no-redef]

        apply_liger_kernel_to_llama(fused_linear_cross_entropy=False)  # that one saves memory, and costs time
    model = load(work, dtype=dtype, attn_implementation=options.peer_attention)
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trainable, options.lr, weight_decay=0.0, fused=True)
    scaler = torch.amp.GradScaler(DEVICE.type, enabled=dtype == torch.float16)
    for step, lr in zip(steps, work.lrs or [options.lr] * len(steps), strict=True):
        optimizer.param_groups[0]["lr"] = lr
        label_count = sum(label != IGNORE for row in step for label in row["labels"])
        total = torch.zeros((), device=DEVICE)
        for rows in packs(step, options.pack_tokens or (320 if DEVICE.type == "cpu" else 4096)):
            ids = torch.tensor([[token for row in rows for token in row["input_ids"]]], device=DEVICE)
            positions = torch.cat([torch.arange(len(row["input_ids"])) for row in rows]).to(DEVICE)[None]
            targets = torch.tensor([label for row in rows for label in [*row["labels"][1:], IGNORE]])
            keep = (targets != IGNORE).nonzero()[:, 0]
            inputs: dict[str, Any] = {"input_ids": ids, "position_ids": positions, "logits_to_keep": keep.to(DEVICE)}
            if options.peer_attention == "varlen":
                lengths = [len(row["input_ids"]) for row in rows]
                inputs["packing"] = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32).to(DEVICE), max(lengths)
            labels = targets[keep].to(DEVICE)
            with torch.autocast(DEVICE.type, dtype, enabled=dtype != torch.float32):
                logits = model(**inputs, use_cache=False).logits.squeeze(0)
            loss = cross_entropy(logits if liger else logits.float(), labels, reduction="sum")
            del logits
            scaler.scale(loss / label_count).backward()
            total += loss.detach() / label_count
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(trainable, 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        log(total.item())
    return model


def trl(options: Benchmark, work: Workload, steps: list[Rows], log: Callable[[float], None], tuned: bool) -> Any:
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    class Clock(TrainerCallback):
        def on_log(self, *_: Any, logs: dict[str, Any], **__: Any) -> None:
            if "loss" in logs:
                log(float(logs["loss"]))

    if tuned:
        model = load(work, dtype=getattr(torch, work.dtype), attn_implementation=options.peer_attention)
        micro_batch = options.trl_micro_batch or (1 if DEVICE.type == "cpu" else options.batch_size)
    else:
        model, micro_batch = load(work, dtype=torch.float32), min(8, options.batch_size)
    config = SFTConfig(
        str(Path(work.rows).with_name("trl")),
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=options.batch_size // micro_batch,
        gradient_checkpointing=not tuned,
        bf16=work.dtype == "bfloat16",
        fp16=work.dtype == "float16",
        use_cpu=DEVICE.type == "cpu",
        num_train_epochs=1,
        learning_rate=options.lr,
        lr_scheduler_type="constant",
        train_sampling_strategy="sequential",
        max_length=None,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    data = Dataset.from_list([row for step in steps for row in step])
    tokenizer = AutoTokenizer.from_pretrained(work.model)
    SFTTrainer(model, args=config, train_dataset=data, processing_class=tokenizer, callbacks=[Clock()]).train()
    return model


def main() -> None:
    peer, settings, workload, output = json.loads(sys.argv[1])
    options, work = Benchmark(**settings), Workload(**workload)
    steps = json.loads(Path(work.examples).read_bytes())
    ends, losses = [], []

    def log(loss: float) -> None:
        losses.append(loss)
        ends.append(time.perf_counter())

    if peer.startswith("peft"):
        model = peft_loop(options, work, steps, log, liger=peer == "peft-liger")
    else:
        model = trl(options, work, steps, log, tuned=peer == "trl-tuned")
    model.save_pretrained(output)
    print(json.dumps([ends, losses, peak_memory(DEVICE)]))


if __name__ == "__main__":
    main()
