# Several GPUs of one machine, each with a whole copy of the base:
#   accelerate launch --config_file recipes/accelerate/ddp.yaml --num_processes 4 recipes/finetune.py ...
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
mixed_precision: "no"  # --dtype sets the precision
