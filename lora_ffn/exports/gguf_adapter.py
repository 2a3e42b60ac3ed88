"""An adapter as a GGUF file, which llama.cpp applies to a base GGUF."""

from contextlib import closing
from pathlib import Path
from typing import Any

import gguf
from gguf import MODEL_ARCH
from torch import Tensor

from lora_ffn.config.model import ModelOptions
from lora_ffn.errors import LoraFfnError
from lora_ffn.exports.changes import adapter_changes
from lora_ffn.model.load import empty_model

# Families whose matrices llama.cpp's converter stores as they are, but for the order of the rows of q and k.
ARCHITECTURES = {
    "llama": MODEL_ARCH.LLAMA,
    "mistral": MODEL_ARCH.LLAMA,
    "granite": MODEL_ARCH.GRANITE,
    "smollm3": MODEL_ARCH.SMOLLM3,
    "qwen2": MODEL_ARCH.QWEN2,
    "qwen3": MODEL_ARCH.QWEN3,
    "gemma": MODEL_ARCH.GEMMA,
    "gemma2": MODEL_ARCH.GEMMA2,
    "gemma3": MODEL_ARCH.GEMMA3,
    "gemma3_text": MODEL_ARCH.GEMMA3,
    "phi3": MODEL_ARCH.PHI3,
    "glm4": MODEL_ARCH.GLM4,
    "olmo2": MODEL_ARCH.OLMO2,
    "cohere": MODEL_ARCH.COMMAND_R,
    "lfm2": MODEL_ARCH.LFM2,
    "gpt2": MODEL_ARCH.GPT2,
}
_INTERLEAVED = (MODEL_ARCH.LLAMA, MODEL_ARCH.GRANITE, MODEL_ARCH.SMOLLM3)


def write_adapter(run: str, base: ModelOptions, path: Path) -> None:
    model = empty_model(base)
    config = model.config.get_text_config()
    architecture = ARCHITECTURES.get(model.config.model_type)
    if architecture is None:
        raise _refusal(f'"{model.config.model_type}" is not among the families that it is written for')
    changes = adapter_changes(run, base)
    if changes.values:
        raise _refusal(f"it has no place for token rows or whole weights, as in {min(changes.values)}")
    layers = changes.layers
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    heads = {"q_proj": config.num_attention_heads, "k_proj": getattr(config, "num_key_value_heads", None)}

    writer = gguf.GGUFWriter(None, gguf.MODEL_ARCH_NAMES[architecture])
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    first = next(iter(layers.values()))
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, _alpha(first))
    for parameter, layer in layers.items():
        if layer.use_dora["default"]:
            raise _refusal("the format has no place for DoRA's magnitudes")
        name = names.get_name(parameter.replace("language_model.", ""), try_suffixes=(".weight",))
        if name is None:
            raise _refusal(f"llama.cpp has no name for {parameter}")
        a, b = (factor["default"].weight.detach().float() for factor in (layer.lora_A, layer.lora_B))
        if architecture in _INTERLEAVED and (count := heads.get(parameter.split(".")[-2])):
            b = _interleave(b, count)
        writer.add_tensor(f"{name}.lora_a", a.numpy())
        writer.add_tensor(f"{name}.lora_b", (b * (_alpha(layer) / _alpha(first))).numpy())  # a file has one alpha

    with closing(writer):
        writer.write_header_to_file(path)
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()


def _alpha(layer: Any) -> float:
    """llama.cpp scales by alpha / rank, so this one carries rsLoRA's scale too."""
    return layer.scaling["default"] * layer.r["default"]


def _interleave(rows: Tensor, heads: int) -> Tensor:
    """transformers' RoPE pairs row i of a head with row i + size/2; llama.cpp's pairs neighbours."""
    return rows.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)


def _refusal(reason: str) -> LoraFfnError:
    return LoraFfnError(f"Cannot write a GGUF adapter: {reason}. Add --quantize q8_0 to write the whole model instead.")
