"""A training loop of your own on the fast engine.

python recipes/own_loop.py HuggingFaceTB/SmolLM2-135M-Instruct train.jsonl my-adapter
"""

import random
import sys
from itertools import batched

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import lora_ffn

name, path, output = sys.argv[1:]
data = lora_ffn.tokenize(path, AutoTokenizer.from_pretrained(name))
base = AutoModelForCausalLM.from_pretrained(name, device_map={"": torch.accelerator.current_accelerator(True) or "cpu"})
model = lora_ffn.add_adapters(base, "gate_up", rank=16)
engine = lora_ffn.open_engine(model, longest=data.train.longest)
optimizer = torch.optim.AdamW(engine.trainable, lr=2e-3, weight_decay=0, fused=True)

order = random.Random(0).sample(range(len(data.train)), len(data.train))
for step, indices in enumerate(batched(order, 16), 1):
    metrics = engine.backward(lora_ffn.supervised([data.train[i] for i in indices]))  # sets each .grad
    torch.nn.utils.clip_grad_norm_(engine.trainable, 1.0)
    optimizer.step()
    print(f"step {step}  loss {metrics['loss']:.4f}")

if data.held_out:
    print(f"held-out loss {lora_ffn.supervised(data.held_out).evaluate(engine)['loss']:.4f}")
model.save_pretrained(output)
