"""A base model as the options ask for it."""

import torch
from transformers import PreTrainedModel

from lora_ffn.config.model import ModelOptions
from lora_ffn.engine.quantize import quantize_int8
from lora_ffn.model.hardware import default_device
from lora_ffn.model.load import copy_out_of_files, load_config, load_model, resolve_dtype


def load_base_model(options: ModelOptions, device: torch.device | str | None = None) -> PreTrainedModel:
    """For int8, the weights wait on the CPU, where they are mapped from their files."""
    device = torch.device(device or default_device())
    if options.quantize != "int8":
        return load_model(options, device)
    dtype = resolve_dtype(options.dtype, device)
    # Widening all the weights as they load would take several times the memory that int8 is chosen for.
    widened = dtype == torch.float32 and load_config(options).dtype == torch.bfloat16
    model = load_model(options.replace(dtype="bfloat16" if widened else str(dtype).removeprefix("torch.")), "cpu")
    quantize_int8(model, device, dtype if widened else None)
    model.config.dtype = dtype
    copy_out_of_files(model)
    return model
