# accelerate launch recipes/finetune.py --config recipes/configs/llama-1b.yaml --data train.jsonl
# The model is gated: accept its terms on the hub, then run `hf auth login`.
model: meta-llama/Llama-3.2-1B-Instruct
strategy: gate_up
rank: 16
alpha: 32
max_length: 4096
