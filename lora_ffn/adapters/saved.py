"""Read a saved PEFT adapter's settings and matrices, and check that they fit a model."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from peft import LoraConfig
from safetensors.torch import save
from torch import Tensor, nn

from lora_ffn.adapters.names import PEFT_PREFIX, ROWS, renamed, retargeted
from lora_ffn.adapters.token_rows import tokens_of
from lora_ffn.errors import LoraFfnError
from lora_ffn.model.matrices import Matrix
from lora_ffn.runs.integrity import read_adapter_files
from lora_ffn.runs.record import WEIGHTS

_REWRITE_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


@dataclass(frozen=True)
class SavedAdapter:
    config: LoraConfig
    weights: dict[str, Tensor]
    """With the config, in the names of the model that it was read for."""
    targets: list[Matrix]
    """A fused matrix counts as masked where one half of its B is zero and the other is not."""
    untrained: bool
    """Every B is still zero, so the weights cannot say which halves are masked."""


def adapter_fingerprint(folder: str) -> str:
    """Equal for adapters with the same weights and scale, wherever they are."""
    config, weights = read_adapter_files(folder)
    scale = [getattr(config, name, None) for name in ("lora_alpha", "use_rslora")]
    return hashlib.sha256(repr(scale).encode() + save(weights)).hexdigest()[:32]


def read_lora(folder: str, model: nn.Module) -> tuple[LoraConfig, dict[str, Tensor]]:
    """The config and the weights of any LoRA adapter that works on the untouched base, in the names of `model`."""
    config, stored = read_adapter_files(folder)
    if not isinstance(config, LoraConfig) or config.peft_type != "LORA":
        raise LoraFfnError(f"{folder} is not a LoRA adapter, but {config.peft_type.value}. Use it through PEFT.")
    for setting in ("alora_invocation_tokens", "layer_replication"):
        if getattr(config, setting, None):
            raise LoraFfnError(f'The adapter in {folder} sets "{setting}", which only PEFT itself applies.')
    if str(config.init_lora_weights).lower().startswith(_REWRITE_THE_BASE):
        raise LoraFfnError(
            f"The adapter in {folder} was initialised with {config.init_lora_weights}, which rewrites the base "
            "weights, so it does not fit the untouched base. Save it as plain LoRA with PEFT's "
            "path_initial_model_for_weight_conversion."
        )
    weights = renamed(stored, model)
    return config if weights.keys() == stored.keys() else retargeted(config, stored, model), weights


def read_adapter(folder: str, model: Any, matrices: Sequence[Matrix]) -> SavedAdapter:
    """The adapter in `folder`, as it lies on a model with these matrices."""
    for name in ("adapter_config.json", WEIGHTS):
        if not Path(folder, name).is_file():
            raise LoraFfnError(f"{folder} has no {name}. --init-adapter takes a run folder or a saved PEFT adapter.")
    config, weights = read_lora(folder, model)
    if config.rank_pattern or config.alpha_pattern:
        raise LoraFfnError(f"{folder} is not a LoRA adapter with one rank and one alpha, so it cannot be continued.")
    tensors = {key.removeprefix(PEFT_PREFIX): weight for key, weight in weights.items()}
    rows = len(tokens_of(config)), model.get_input_embeddings().weight.shape[1]
    tensors = {key: weight for key, weight in tensors.items() if not (key.endswith(ROWS) and weight.shape == rows)}
    targets, untrained = [], True
    for matrix in matrices:
        rank = config.r * matrix.copies
        # PEFT names an adapter on experts after their module, and nests the second inside the first.
        owner = matrix.path.rpartition(".")[0]
        for stem in (owner, f"{owner}.base_layer") if matrix.experts else (matrix.path,):
            a, b = tensors.get(f"{stem}.lora_A.weight"), tensors.get(f"{stem}.lora_B.weight")
            if a is None or b is None or (a.shape, b.shape) != ((rank, matrix.d_in.value), (matrix.rows, rank)):
                continue
            moved = [role for role, rows in zip(matrix.roles, b.chunk(len(matrix.roles)), strict=True) if rows.any()]
            targets.append(matrix.only(moved or matrix.roles))
            untrained &= not moved
            for part in ("lora_A.weight", "lora_B.weight", "lora_magnitude_vector"):
                tensors.pop(f"{stem}.{part}", None)
    if tensors or not targets:
        raise LoraFfnError(
            f"The adapter in {folder} does not fit this model: {next(iter(tensors), 'its content')} matches none of "
            f"the model's FFN or attention matrices in name and shape. It was made for "
            f"{config.base_model_name_or_path or 'another model'}; check --model."
        )
    return SavedAdapter(config, weights, targets, untrained)
