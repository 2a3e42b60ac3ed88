"""Tell whether some weights are those that a run was trained on."""

import hashlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from lora_ffn.model.layout import bare_model
from lora_ffn.model.load import quantized_layers
from lora_ffn.runs import RunRecord

FIRST_VALUES = 64


def first_values(model: nn.Module) -> dict[str, Tensor]:
    """The start of every base weight, by its name in the bare model. 4-bit packing differs by device, so not those."""
    return {
        name.replace(".base_layer", ""): weight.detach().flatten()[:FIRST_VALUES].cpu()
        for name, weight in bare_model(model).named_parameters()
        if weight.is_floating_point() and not (weight.is_meta or hasattr(weight, "quant_state") or "lora_" in name)
    }


def fingerprint(values: Mapping[str, Tensor]) -> str:
    """A hash of `first_values`: enough to tell checkpoints apart, at no cost."""
    return hashlib.sha256(b"".join(values[name].float().numpy().tobytes() for name in sorted(values))).hexdigest()[:16]


def is_another_base(record: RunRecord, model: Any, stored: Mapping[str, Tensor] | None = None) -> bool:
    """Whether the weights differ from the run's base. False where rounding or quantisation could explain it.

    `stored` are the first values as the checkpoint's files hold them, for a `model` on the meta device.
    """
    model, trained = bare_model(model), getattr(torch, record.settings["dtype"])
    same_dtype = stored is None and model.dtype == trained
    # Weights that were never rounded give the run's by rounding, unless the family keeps some of them in float32.
    unrounded = stored is not None or model.dtype == torch.float32
    mixed = trained != torch.float32 and (model._keep_in_fp32_modules or model._keep_in_fp32_modules_strict)
    same_packing = bool(quantized_layers(model)) == bool(record.settings.get("quantize"))
    if not (record.base.get("fingerprint") and same_packing and (same_dtype or (unrounded and not mixed))):
        return False

    values = first_values(model) if stored is None else stored
    values = values if same_dtype else {name: value.to(trained) for name, value in values.items()}
    # A caller may have trained on a model that they loaded in 4 bits other than NF4, which the settings do not show.
    packed = {
        f"{name.replace('.base_layer', '')}.weight"
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and module is not model.get_output_embeddings()
    }
    unpacked = {name: value for name, value in values.items() if name not in packed}
    return record.base["fingerprint"] not in (fingerprint(values), fingerprint(unpacked))
