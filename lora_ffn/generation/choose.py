"""From logits to each reply's next tokens, with one read from the device."""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers import LogitsProcessorList

from lora_ffn.config.inference import SamplingOptions
from lora_ffn.engine.transfer import upload
from lora_ffn.errors import LoraFfnError

Prompt = tuple[int, ...]
_BITS = 30  # of a random draw. Probabilities are summed as integers of twice as many, which is exact on any device.


class NotFinite(LoraFfnError):
    """The model's logits hold NaN or infinity."""


@dataclass(eq=False)
class Completion:
    """A request, and its reply so far."""

    prompt: Prompt
    limit: int
    """The most tokens that the reply may have."""
    sampling: SamplingOptions
    seed: int = 0
    """Its random numbers depend on this alone, and not on the replies beside it."""
    on_token: Callable[[int], Any] | None = None
    tokens: list[int] = field(default_factory=list)
    """With the stop token, if one ended it."""
    logprobs: list[float] = field(default_factory=list)
    """Of each token, in the distribution that it was drawn from."""
    stopped: bool = False

    @property
    def finished(self) -> bool:
        return self.stopped or len(self.tokens) >= self.limit

    @property
    def reply(self) -> list[int]:
        """The tokens without the stop token."""
        return self.tokens[:-1] if self.stopped else list(self.tokens)


class Choice(NamedTuple):
    """Where a reply needs a token: after its tokens so far and these `guesses`, from that `row` of the logits."""

    completion: Completion
    row: int
    guesses: Sequence[int] = ()


@lru_cache(maxsize=64)
def _processors(options: SamplingOptions) -> LogitsProcessorList:
    """In the order that transformers' `generate` applies them."""
    steps = LogitsProcessorList()
    if options.repetition_penalty != 1:
        steps.append(transformers.RepetitionPenaltyLogitsProcessor(options.repetition_penalty))
    if options.temperature:
        if options.temperature != 1:
            steps.append(transformers.TemperatureLogitsWarper(options.temperature))
        if options.top_k:
            steps.append(transformers.TopKLogitsWarper(options.top_k))
        if options.top_p < 1:
            steps.append(transformers.TopPLogitsWarper(options.top_p))
        if options.min_p:
            steps.append(transformers.MinPLogitsWarper(options.min_p))
    return steps


def _choose(logits: Tensor, choices: list[Choice]) -> Tensor:
    """[rows, 2]: a token and its probability, for rows with the same options."""
    options, seen = choices[0].completion.sampling, None
    if options.repetition_penalty != 1:  # padded with each row's first token, which it has seen anyway
        rows = [[*own.prompt, *own.tokens, *guesses] for own, _, guesses in choices]
        width = max(map(len, rows))
        seen = upload(np.array([row[:1] * (width - len(row)) + row for row in rows]), logits.device)
    for process in _processors(options):
        logits = process(seen, logits)
    probabilities = logits.softmax(-1)
    if options.temperature:
        seeds = (own.seed << 32 | len(own.tokens) + len(guesses) for own, _, guesses in choices)
        draws = [[random.Random(seed).getrandbits(_BITS)] for seed in seeds]
        totals = (probabilities * 4.0**_BITS).long().cumsum_(-1)
        targets = totals[:, -1:].bitwise_right_shift(_BITS) * upload(np.array(draws), logits.device)
        tokens = torch.searchsorted(totals, targets, right=True).clamp_(max=logits.shape[1] - 1)
    else:
        tokens = logits.argmax(-1, keepdim=True)
    return torch.cat([tokens.float(), probabilities.gather(1, tokens)], dim=1)


def extend(choices: Sequence[Choice], logits: Tensor, stop_ids: Sequence[int]) -> None:
    """Make each choice, and add the tokens that follow right guesses. A reply's choices come in order."""
    alike: dict[SamplingOptions, list[Choice]] = defaultdict(list)
    for choice in choices:
        alike[choice.completion.sampling].append(choice)
    chosen = []
    for members in alike.values():
        own = [choice.row for choice in members]
        part = (
            logits if own == list(range(len(logits))) else logits.index_select(0, upload(np.array(own), logits.device))
        )
        chosen.append(_choose(part.float(), members))
    results = torch.cat(chosen).tolist()
    before = {choice.completion: len(choice.completion.tokens) for choice in choices}
    for (completion, _, guesses), (token, probability) in zip(chain(*alike.values()), results, strict=True):
        if completion.finished or completion.tokens[before[completion] :] != list(guesses):
            continue
        if not probability > 0:
            raise NotFinite(
                "The model's output is not finite. If it runs in float16, pass --dtype float32 or bfloat16."
            )
        completion.tokens.append(int(token))
        completion.logprobs.append(math.log(probability))
        completion.stopped = token in stop_ids
        if completion.on_token:
            completion.on_token(int(token))
