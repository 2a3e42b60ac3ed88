# accelerate launch recipes/finetune.py --config recipes/configs/llama-8b.yaml --data train.jsonl
# The base takes 15 GiB in bfloat16. On smaller GPUs, use recipes/accelerate/fsdp.yaml or llama-8b-nf4.yaml.
# The model is gated: accept its terms on the hub, then run `hf auth login`.
model: meta-llama/Llama-3.1-8B-Instruct
strategy: gate_up
rank: 16
alpha: 32
batch_size: 32
max_length: 4096
