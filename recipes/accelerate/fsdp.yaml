# Several GPUs of one machine, with the base's layers split over them:
#   accelerate launch --config_file recipes/accelerate/fsdp.yaml --num_processes 4 recipes/finetune.py ...
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
fsdp_config:
  fsdp_version: 2  # lora_ffn wraps the layers itself, and reads no other fsdp_ setting
num_machines: 1
num_processes: 2
mixed_precision: "no"  # --dtype sets the precision
