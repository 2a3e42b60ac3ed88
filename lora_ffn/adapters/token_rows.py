"""Rows of the embedding and the head that an adapter replaces: PEFT's `trainable_token_indices`."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from peft import LoraConfig
from peft.utils.other import TrainableTokensWrapper
from torch import nn

from lora_ffn.model.hardware import fork_rng
from lora_ffn.model.layout import bare_model
from lora_ffn.model.tokens import vocabulary_of


def embedding_and_head(model: Any) -> tuple[Any, Any]:
    return model.get_input_embeddings(), model.get_output_embeddings()


def embedding_and_head_names(model: Any) -> list[str]:
    """In a bare model, in the order of its modules."""
    own = embedding_and_head(model)
    return [name for name, module in model.named_modules() if module in own]


def token_indices(model: Any, tokens: Sequence[int]) -> list[int] | dict[str, list[int]]:
    """PEFT's setting for a bare model. A plain list reaches the head only if that is tied."""
    if getattr(model.config, "tie_word_embeddings", False):
        return list(tokens)
    return {name.rpartition(".")[2]: list(tokens) for name in embedding_and_head_names(model)}


def tokens_of(config: LoraConfig) -> list[int]:
    """Those that have a row in an adapter with this config."""
    indices = getattr(config, "trainable_token_indices", None) or []
    return sorted({token for own in (indices.values() if isinstance(indices, dict) else [indices]) for token in own})


def with_gaps(model: Any, tokens: Sequence[int]) -> list[int]:
    """Every row that the model grows by is the adapter's, so that it cannot matter how a loader fills them."""
    return sorted({*tokens, *range(vocabulary_of(model).embedding, max(tokens, default=-1) + 1)})


@torch.no_grad()
def grow(model: Any, tokens: Sequence[int], undo: ExitStack | None = None) -> None:
    """Give a bare model rows for these tokens. A new row is the mean of the old ones: a token of middling odds."""
    size = vocabulary_of(model).embedding
    if max(tokens, default=0) < size:
        return
    with fork_rng(model.device):
        model.resize_token_embeddings(max(tokens) + 1, mean_resizing=False)
    for parameter in (parameter for module in embedding_and_head(model) for parameter in module.parameters()):
        parameter[size:] = parameter[:size].mean(0)
    if undo:
        undo.callback(model.resize_token_embeddings, size, mean_resizing=False)


def token_layer(module: Any) -> Any:
    """PEFT's layer of token rows, if this embedding or head has one."""
    return module.token_adapter if isinstance(module, TrainableTokensWrapper) else None


def trained_rows(model: Any) -> dict[nn.Parameter, nn.Module]:
    """The rows that are being trained, each with the frozen layer that they belong to. Tied ones occur once."""
    layers = filter(None, map(token_layer, embedding_and_head(bare_model(model))))
    return {
        rows: layer.base_layer
        for layer in layers
        for rows in layer.trainable_tokens_delta.values()
        if rows.requires_grad
    }
