# Two machines with eight GPUs each. Run this on both, with --machine_rank 0 on the first and 1 on the second:
#   accelerate launch --config_file recipes/accelerate/multi_node.yaml \
#     --main_process_ip ADDRESS_OF_THE_FIRST --machine_rank 0 recipes/finetune.py --output runs/shared ...
# Add --shard after the script's name to split the base over all sixteen GPUs.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 16  # over all machines
main_process_port: 29500
rdzv_backend: static
same_network: true
mixed_precision: "no"  # --dtype sets the precision
