"""Token ids in, token ids out: the replies to a list of prompts."""

import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedTokenizerBase

from lora_ffn.config.inference import SamplingOptions
from lora_ffn.errors import LoraFfnError
from lora_ffn.generation.choose import Completion
from lora_ffn.generation.sampler import SPLIT_TOKENS, Sampler, common_length
from lora_ffn.model.layout import bare_model
from lora_ffn.model.load import context_length

Progress = Callable[[str], Any]  # receives a line that says how far the work is
GREEDY = SamplingOptions()
_REPLY_TOKENS = 128  # what a reply is taken to cost, where its limit allows


def unreported(line: str) -> None:
    pass


def complete(
    model: nn.Module,
    prompts: Sequence[Sequence[int]],
    stop_ids: Sequence[int],
    *,
    max_new_tokens: int,
    sampling: SamplingOptions = GREEDY,
    batch_size: int | None = None,
    on_token: Callable[[int], Any] | None = None,
    progress: Progress = unreported,
) -> list[list[int]]:
    """The continuation of each prompt, without its stop token. It also ends where the model's context does.

    Under greedy decoding equal prompts are generated once. `on_token` receives each token, the stop token too.
    """
    completions = requests(model, prompts, max_new_tokens, sampling)
    if not sampling.temperature:
        distinct = {completion.prompt: completion for completion in completions}
        completions = [distinct[completion.prompt] for completion in completions]
    for completion in completions:
        completion.on_token = on_token
    finish(Sampler(model, stop_ids, rows=batch_size), list(dict.fromkeys(completions)), progress)
    return [completion.reply for completion in completions]


def requests(
    model: nn.Module, prompts: Sequence[Sequence[int]], max_new_tokens: int, sampling: SamplingOptions
) -> list[Completion]:
    """An empty completion for each prompt, with its own seed. These follow `sampling.seed`, or torch's generator."""
    context = context_length(bare_model(model).config)
    unseeded = sampling.seed is None and sampling.temperature
    seeds = random.Random(int(torch.randint(2**62, (), device="cpu")) if unseeded else sampling.seed)
    options, completions = SamplingOptions.part_of(sampling, seed=None), []
    for number, prompt in enumerate(prompts, 1):
        if not prompt:
            raise LoraFfnError(f"Prompt {number} is empty.")
        if context and len(prompt) >= context:
            raise LoraFfnError(
                f"Prompt {number} has {len(prompt):,} tokens, which leaves no room for a reply in the model's context "
                f"of {context:,}. Shorten it."
            )
        limit = min(max_new_tokens, context - len(prompt)) if context else max_new_tokens
        completions.append(Completion(tuple(prompt), limit, options, seeds.getrandbits(64)))
    return completions


def finish(sampler: Sampler, completions: Sequence[Completion], progress: Progress = unreported) -> None:
    """Write all the replies, in the order that costs least."""
    done = 0
    for group in _of_like_length(sorted(completions, key=lambda completion: completion.prompt)):
        progress(f"generated {done:,} of {len(completions):,} replies")
        for completion in group:
            sampler.add(completion)
        while sampler.busy:
            if finished := sampler.step():
                done += len(finished)
                progress(f"generated {done:,} of {len(completions):,} replies")


def _of_like_length(completions: list[Completion]) -> Iterator[list[Completion]]:
    """Sorted ones, in sorted groups that cost less padded to their longest than they would apart."""
    if not completions:
        return
    shared = common_length(completions[0].prompt, completions[-1].prompt)
    group: list[int] = []
    tokens = 0
    for i in sorted(range(len(completions)), key=lambda i: len(completions[i].prompt)):
        length, reply = len(completions[i].prompt) - shared, min(completions[i].limit, _REPLY_TOKENS)
        if len(group) * length - tokens > SPLIT_TOKENS + tokens // 2 + len(group) * reply:
            yield [completions[member] for member in sorted(group)]
            group, tokens = [], 0
        group.append(i)
        tokens += length
    yield [completions[member] for member in sorted(group)]


def was_cut_off(model: nn.Module, prompt: Sequence[int], reply: Sequence[int], max_new_tokens: int) -> bool:
    """Whether `complete` ended the reply at the limit or at the end of the context, instead of at a stop token."""
    return len(reply) == max_new_tokens or len(prompt) + len(reply) == context_length(bare_model(model).config)


def reply_text(tokenizer: PreTrainedTokenizerBase, ids: Sequence[int]) -> str:
    """Special tokens stay, because they mark reasoning and tool calls."""
    return tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)
