# An 8B model on one 16 GB card, by the memory estimate (QLoRA). It needs the nf4 extra.
#   accelerate launch recipes/finetune.py --config recipes/configs/llama-8b-nf4.yaml --data train.jsonl
# The model is gated: accept its terms on the hub, then run `hf auth login`.
model: meta-llama/Llama-3.1-8B-Instruct
quantize: nf4
strategy: gate_up
rank: 16
alpha: 32
max_length: 2048
