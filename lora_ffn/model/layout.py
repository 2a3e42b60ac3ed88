"""Find the decoder layers and their feed-forward blocks, from the modules that a model has and their shapes."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.activations import ACT2FN
from transformers.pytorch_utils import Conv1D

from lora_ffn.config.strategies import Role
from lora_ffn.errors import LoraFfnError
from lora_ffn.model.matrices import Matrix, Size

# (gate, up, down). Shapes cannot tell gate from up, so the roles come from these conventions; shapes confirm them.
_CONVENTIONS: list[tuple[str | None, str, str]] = [
    ("gate_proj", "up_proj", "down_proj"),
    ("w1", "w3", "w2"),
    ("gate_up_proj", "gate_up_proj", "down_proj"),
    ("input_linear", "input_linear", "output_linear"),
    (None, "up_proj", "down_proj"),
    (None, "c_fc", "c_proj"),
    (None, "fc1", "fc2"),
    (None, "fc_in", "fc_out"),
    (None, "dense_h_to_4h", "dense_4h_to_h"),
]
# Hybrids put linear attention or a gated convolution where the other layers have attention.
_TOKEN_MIXER = re.compile("attn|attention|conv", re.IGNORECASE)


@dataclass(frozen=True)
class Ffn:
    """One feed-forward block. `gate`, `up` and `down` are attribute names on `module`."""

    layer: int
    path: str
    module: nn.Module
    kind: Literal["gated", "fused", "classic", "experts"]
    gate: str | None
    up: str
    down: str
    act: Callable[[Tensor], Tensor]
    d_model: int
    d_ff: int
    experts: int = 1


@dataclass(frozen=True)
class Layout:
    """The language model's layers. A vision or audio tower is no part of it."""

    layers: list[nn.Module]
    ffns: list[Ffn]
    activation: str
    config: PreTrainedConfig
    matrices: list[Matrix]
    """Every FFN matrix and attention projection, by layer. Routers are left out."""


def find_layout(model: nn.Module) -> Layout:
    """The layout of a bare, PEFT-wrapped or meta model."""
    bare = bare_model(model)
    config = bare.config.get_text_config()
    prefix, layers = decoder_layers(bare)
    ffns, matrices = [], []
    for index, layer in enumerate(layers):
        modules = list(_walk(f"{prefix}.{index}", layer))
        found = [ffn for path, module in modules if (ffn := _as_ffn(index, path, module, config))]
        _check_experts(modules, found)
        ffns += found
        matrices += [matrix for ffn in found for matrix in ffn_matrices(ffn)]
        matrices += _attention_matrices(index, f"{prefix}.{index}", layer, config)
    if not ffns:
        raise LoraFfnError(
            f"{bare.name_or_path or 'This model'} ({type(bare).__name__}) has no feed-forward block to adapt: no layer "
            "holds gate, up and down matrices, or a classic pair of up and down. Choose a model such as Llama or Qwen."
        )
    return Layout(layers, ffns, _activation_name(ffns[0].act, config), config, matrices)


def bare_model(model: Any) -> Any:
    """The transformers model inside a `PeftModel`, or the model itself."""
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


def layer_config(config: PreTrainedConfig, layer: int) -> PreTrainedConfig:
    """Where layers differ, as in Gemma 4, their settings can be read only from their own configs."""
    return config.per_layer_config[layer] if getattr(config, "is_heterogeneous", False) else config


def attention_widths(config: PreTrainedConfig, layer: int) -> tuple[int, int]:
    """The width of a layer's queries, and of its keys or values."""
    config = layer_config(config, layer)
    heads = getattr(config, "num_attention_heads", None) or 1
    head = getattr(config, "head_dim", None) or config.hidden_size // heads
    return heads * head, (getattr(config, "num_key_value_heads", None) or heads) * head


def is_adapters(parameter: str) -> bool:
    """Whether the parameter of this name belongs to an adapter."""
    return "lora_" in parameter or "trainable_tokens_" in parameter


def count_parameters(model: nn.Module) -> int:
    """The base model's parameters: tied ones once, quantised ones at their true number, adapters not at all."""
    return sum(buffer.numel() for buffer in model.buffers() if buffer.dtype == torch.int8) + sum(
        state.shape.numel() if (state := getattr(parameter, "quant_state", None)) else parameter.numel()
        for name, parameter in model.named_parameters()
        if not is_adapters(name)
    )


def decoder_layers(model: Any) -> tuple[str, list[nn.Module]]:
    """The longest list of modules beside the token embedding, and its name."""
    embedding = model.get_input_embeddings()
    path = next((name for name, module in model.named_modules() if module is embedding), "")
    while path:
        path = path.rpartition(".")[0]
        modules = model.get_submodule(path).named_modules(prefix=path)
        lists = [(name, list(module)) for name, module in modules if isinstance(module, nn.ModuleList)]
        if lists:
            return min(lists, key=lambda found: (found[0].count("."), -len(found[1])))
    return "", []


def _unwrapped(module: Any) -> Any:
    return module.get_base_layer() if hasattr(module, "get_base_layer") else module


def _walk(path: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """`named_modules` as it is without adapters."""
    yield path, (module := _unwrapped(module))
    for name, child in module.named_children():
        yield from _walk(f"{path}.{name}", child)


def _shape(module: nn.Module, name: str) -> tuple[int, int, int] | None:
    """(experts, d_in, d_out) of an attribute that is a matrix, with 0 experts for a linear layer."""
    matrix = _unwrapped(getattr(module, name, None))
    if isinstance(matrix, nn.Linear):
        return 0, matrix.in_features, matrix.out_features
    if isinstance(matrix, Conv1D):
        return 0, matrix.nx, matrix.nf
    if isinstance(matrix, Tensor) and matrix.ndim == 3:
        experts, rows, columns = matrix.shape
        return (experts, rows, columns) if getattr(module, "is_transposed", False) else (experts, columns, rows)
    return None


def _as_ffn(layer: int, path: str, module: nn.Module, config: PreTrainedConfig) -> Ffn | None:
    for gate, up, down in _CONVENTIONS:
        if not (shape := _shape(module, down)):
            continue
        experts, d_ff, d_model = shape
        expected = (experts, d_model, 2 * d_ff if gate == up else d_ff)
        if d_model == config.hidden_size and all(_shape(module, name) == expected for name in (gate or up, up)):
            kind: Any = "experts" if experts else "classic" if gate is None else "fused" if gate == up else "gated"
            return Ffn(layer, path, module, kind, gate, up, down, _act(module, config), d_model, d_ff, experts or 1)
    return None


def _check_experts(modules: list[tuple[str, nn.Module]], found: list[Ffn]) -> None:
    """Experts in an unknown form must not be passed over, leaving only a shared expert or a dense layer adapted."""
    for path, module in modules:
        if path.endswith("experts") and not any(f"{ffn.path}.".startswith(f"{path}.") for ffn in found):
            raise LoraFfnError(
                f"{path} ({type(module).__name__}) holds its experts in a form that is not supported: "
                "their gate, up and down matrices cannot be told apart. Choose another model."
            )


def ffn_matrices(ffn: Ffn) -> Iterator[Matrix]:
    experts = ffn.experts if ffn.kind == "experts" else 0
    d_model, d_ff = Size("d_model", ffn.d_model), Size("d_expert" if experts else "d_ff", ffn.d_ff)
    inputs: list[tuple[Role, str | None]] = [("gate", ffn.gate), ("up", ffn.up)]
    for name in dict.fromkeys(name for _, name in inputs if name):
        roles = tuple(role for role, holder in inputs if holder == name)
        yield Matrix(ffn.layer, f"{ffn.path}.{name}", roles, d_model, d_ff, experts)
    yield Matrix(ffn.layer, f"{ffn.path}.{ffn.down}", ("down",), d_ff, d_model, experts)


def _attention_matrices(index: int, path: str, layer: nn.Module, config: PreTrainedConfig) -> Iterator[Matrix]:
    d_q, d_kv = attention_widths(config, index)
    symbols = {d_q + 2 * d_kv: "d_qkv", d_kv: "d_kv", d_q: "d_q", config.hidden_size: "d_model"}
    for child_name, child in layer.named_children():
        if not _TOKEN_MIXER.search(child_name + type(child).__name__):
            continue
        for owner_path, owner in _walk(f"{path}.{child_name}", child):
            for name, _ in owner.named_children():
                if shape := _shape(owner, name):
                    d_in, d_out = (Size(symbols.get(size, str(size)), size) for size in shape[1:])
                    yield Matrix(index, f"{owner_path}.{name}", ("attention",), d_in, d_out)


def _configured_activations(config: PreTrainedConfig) -> list[str]:
    fields = ("hidden_activation", "hidden_act", "activation_function", "activation", "mlp_hidden_act")
    return [name for field in fields if isinstance(name := getattr(config, field, None), str) and name in ACT2FN]


def _act(module: nn.Module, config: PreTrainedConfig) -> Callable[[Tensor], Tensor]:
    for name in ("act_fn", "activation_fn", "act", "activation", "gelu_impl"):
        if callable(act := getattr(module, name, None)):
            return act
    # Blocks in Meta's style call F.silu in their forward pass and name it nowhere.
    return ACT2FN[next(iter(_configured_activations(config)), "silu")]


def _activation_name(act: Callable[[Tensor], Tensor], config: PreTrainedConfig) -> str:
    names = [*_configured_activations(config), "silu"]
    return next(
        (name for name in names if type(ACT2FN[name]) is type(act)), getattr(act, "__name__", type(act).__name__)
    )
