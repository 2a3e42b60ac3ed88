"""Which tokens a model has. Find the special tokens that the base model never learned.

Training pushes the output rows of all unseen tokens the same way, so they end up nearly equal. With a frozen head,
no adapter can make one of them likelier than its twins: a model whose end-of-turn token is among them would train
without complaint, and never stop. Such tokens get trainable rows.
"""

from collections.abc import Container, Iterable
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from lora_ffn.data.chat.vocabulary import Vocabulary
from lora_ffn.data.example import IGNORE, Example

# As a share of a typical row's distance from the mean row. <|im_end|> is 0.02 from its nearest twin in SmolLM2-135M,
# and 0.2 after instruction tuning; ordinary tokens are about 1 from their neighbours.
TWIN_DISTANCE = 0.1
MARGIN = 3.0  # a model that knows the token puts its logit this far above the twin's, where the token is due
SAMPLE = 256  # examples searched for special tokens
TRIALS = 4  # examples in which a suspect token gets its chance
CHUNK = 4096  # rows of the head held in float32 at a time


def vocabulary_of(model: Any) -> Vocabulary:
    """The model may be an empty one."""
    rows = model.get_input_embeddings().weight.shape[0]
    return Vocabulary(rows, getattr(model.get_output_embeddings(), "out_features", rows))


def has_vocabulary(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Without its files, a tokenizer class may still build, holding nothing but its special and added tokens."""
    return len(tokenizer) > len(_special(tokenizer)) + 1


def _special(tokenizer: PreTrainedTokenizerBase) -> set[int]:
    return {*tokenizer.added_tokens_decoder, *tokenizer.all_special_ids}


def learned_special_tokens(tokenizer: PreTrainedTokenizerBase, examples: Iterable[Example]) -> list[int]:
    return sorted(_special(tokenizer) & {token for example in islice(examples, SAMPLE) for token in _produced(example)})


def twins(head: Tensor, tokens: list[int]) -> dict[int, int]:
    """Those of `tokens` whose row of the head nearly equals another, each with that other."""
    tokens = [token for token in tokens if token < len(head)]
    if not tokens or not head.is_floating_point():
        return {}
    nearest = zip(tokens, *_nearest_rows(head, tokens), strict=True)
    return {token: twin for token, distance, twin in nearest if distance < TWIN_DISTANCE}


@torch.no_grad()
def untrained_tokens(
    model: Any, tokenizer: PreTrainedTokenizerBase, examples: Iterable[Example], taught: Container[int] = ()
) -> list[int]:
    """The special tokens in `examples` that have a twin in the head, or none if the model can write all that it must.

    It can write a token that has a twin if it shows that it tells the two apart, or if an adapter has `taught` it.
    """
    sample = sorted(islice(examples, SAMPLE), key=lambda example: len(example.input_ids))
    head, size = model.get_output_embeddings().weight, vocabulary_of(model).embedding
    readable = [example for example in sample if max(example.input_ids) < size]  # the others hold new tokens
    for token, twin in twins(head, learned_special_tokens(tokenizer, sample)).items():
        trials = islice((example for example in readable if token in _produced(example)), TRIALS)
        if token not in taught and all(_margin(model, example, token, twin) < MARGIN for example in trials):
            seen = {token for example in sample for token in example.input_ids}
            return list(twins(head, sorted(_special(tokenizer) & seen)))
    return []


def _produced(example: Example) -> list[int]:
    """The labels that the tuned model must write itself. Where prompts are learned too, only the last is sure to be."""
    return example.labels if IGNORE in example.labels[1:] else example.labels[-1:]


def _nearest_rows(head: Tensor, tokens: list[int]) -> tuple[list[float], list[int]]:
    """For each token, the distance to the nearest other row, and that row."""
    mean = sum(chunk.float().sum(0, keepdim=True) for chunk in head.split(CHUNK)) / len(head)
    points = torch.cat([head[tokens].float(), torch.as_tensor(mean)])
    distances = torch.cat([torch.cdist(points, chunk.float()) for chunk in head.split(CHUNK)], dim=1)
    distances[range(len(tokens)), tokens] = torch.inf
    nearest = distances[:-1].min(dim=1)
    return (nearest.values / distances[-1].median()).tolist(), nearest.indices.tolist()


def _margin(model: Any, example: Example, token: int, twin: int) -> float:
    """The logit of `token` less its twin's, at the last place where it is a label."""
    position = len(example.labels) - 1 - example.labels[::-1].index(token)
    context = torch.tensor([example.input_ids[:position]], device=model.device)
    logits = model(input_ids=context, logits_to_keep=1, use_cache=False).logits[0, -1]
    return (logits[token] - logits[twin]).item()
