"""Refuse special tokens that the base model never learned."""

from collections.abc import Iterable

from torch import nn
from transformers import PreTrainedTokenizerBase

from lora_ffn.data.example import Example
from lora_ffn.errors import LoraFfnError


def check_special_tokens(model: nn.Module, tokenizer: PreTrainedTokenizerBase, examples: Iterable[Example]) -> None:
    rows = model.get_input_embeddings().num_embeddings
    if (largest := max((max(example.input_ids) for example in examples), default=0)) >= rows:
        raise LoraFfnError(f"The model has no embedding for {tokenizer.convert_ids_to_tokens(largest)}.")
