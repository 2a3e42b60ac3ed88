#!/bin/bash
# From the project's folder, with its environment active:
#   sbatch recipes/slurm.sh --config recipes/configs/llama-8b.yaml --data train.jsonl --output runs/llama-8b
# When time runs out, Slurm's SIGTERM makes the run save. Submit the same line again to continue it.
#SBATCH --job-name=lora-ffn
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

MAIN_NODE=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export MAIN_NODE

# One launcher a node, and it starts a process a GPU. Single quotes, so that each node fills in its own rank.
# --resume starts the run if the folder has none, so a requeued job needs no other command.
srun --kill-on-bad-exit bash -c 'exec accelerate launch --config_file recipes/accelerate/multi_node.yaml \
    --num_machines "$SLURM_NNODES" --num_processes "$((SLURM_NNODES * SLURM_GPUS_ON_NODE))" \
    --machine_rank "$SLURM_NODEID" --main_process_ip "$MAIN_NODE" \
    recipes/finetune.py --resume "$@"' launch "$@"
