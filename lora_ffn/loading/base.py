"""A base model as the options ask for it."""

import torch
from transformers import PreTrainedModel

from lora_ffn.config.model import ModelOptions
from lora_ffn.engine.quantize import quantize_int8
from lora_ffn.model.hardware import default_device
from lora_ffn.model.load import copy_out_of_files, load_model, resolve_dtype


def load_base_model(options: ModelOptions, device: torch.device | str | None = None) -> PreTrainedModel:
    """For int8, the weights wait on the CPU, where they are mapped from their files."""
    device = torch.device(device or default_device())
    if options.quantize != "int8":
        return load_model(options, device)
    model = load_model(options.replace(dtype=str(resolve_dtype(options.dtype, device)).removeprefix("torch.")), "cpu")
    quantize_int8(model, device)
    copy_out_of_files(model)
    return model
