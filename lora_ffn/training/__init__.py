"""`train`: `finetune` plans a `job`, which `run` takes through the steps of `loop`."""
