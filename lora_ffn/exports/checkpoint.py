"""A base checkpoint's files, fetched if need be, and an adapter laid over its structure without its weights."""

from functools import partial
from pathlib import Path
from typing import Any

from peft import get_peft_model
from peft.tuners.lora import LoraLayer
from transformers import PreTrainedModel
from transformers.utils import cached_file

from lora_ffn.adapters.plan import plan_adapters
from lora_ffn.config.model import AdapterOptions, ModelOptions
from lora_ffn.errors import LoraFfnError
from lora_ffn.model.files import SAFETENSORS, Checkpoint, shards
from lora_ffn.model.load import empty_model, without_unused_bitsandbytes
from lora_ffn.runs.record import WEIGHTS


def base_file(base: ModelOptions, name: str) -> Path | None:
    """A file of the checkpoint, downloaded if need be."""
    found = cached_file(
        base.model,
        name,
        revision=base.revision,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )
    return Path(found) if found else None


def fetch_checkpoint(base: ModelOptions) -> Checkpoint:
    if not (paths := shards(partial(base_file, base))):
        raise LoraFfnError(
            f"{base.model} lacks {SAFETENSORS} or one of its shards, and merging reads safetensors only. Load the base "
            "with transformers, save it with save_pretrained, and pass that folder as --model."
        )
    return Checkpoint(paths)


def adapter_layers(folder: str, base: ModelOptions) -> tuple[PreTrainedModel, dict[str, Any]]:
    """The bare base on the meta device, and PEFT's layer, with the adapter's weights, for each adapted parameter."""
    bare = empty_model(base)
    adapter = plan_adapters(bare, AdapterOptions(init_adapter=folder)).saved  # refuses one that does not fit
    assert adapter is not None
    config = adapter.config
    config.base_model_name_or_path, config.init_lora_weights = None, True
    with without_unused_bitsandbytes():
        model = get_peft_model(empty_model(base), config, low_cpu_mem_usage=True)
    # PEFT's own loader would move the adapter to the base's device, where it would have no values.
    saved = {f"{key.removesuffix('.weight')}.default.weight": v for key, v in adapter.weights.items()}
    model.load_state_dict({key: value.float() for key, value in saved.items()}, strict=False, assign=True)
    if any(parameter.is_meta for name, parameter in model.named_parameters() if "lora_" in name):
        raise LoraFfnError(f"{Path(folder, WEIGHTS)} lacks matrices that adapter_config.json names.")
    layers = {
        f"{path.replace('.base_layer', '')}.{getattr(layer, 'parameter_name', 'weight')}": layer
        for path, layer in model.get_base_model().named_modules()
        if isinstance(layer, LoraLayer)
    }
    return bare, layers
