"""Token ids in, token ids out: batched generation."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from itertools import groupby, takewhile
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedModel, PreTrainedTokenizerBase

from lora_ffn.config.inference import SamplingOptions
from lora_ffn.data.chat.tokens import shared_length
from lora_ffn.errors import LoraFfnError
from lora_ffn.generation.cache import PADDING, SharedCache, Unsupported
from lora_ffn.model.hardware import free_memory, seeded
from lora_ffn.model.layout import attention_widths, bare_model
from lora_ffn.model.load import context_length, fixed_rope_length

Prompt = tuple[int, ...]
Progress = Callable[[str], Any]  # receives a line that says how far the work is
GREEDY = SamplingOptions()
_MAX_ROWS = 256
_SPLIT_TOKENS = 1024  # a further batch costs about as much as computing this many tokens
_REPLY_TOKENS = 128  # what a reply is taken to cost, where its limit allows


def unreported(line: str) -> None:
    pass


@dataclass(frozen=True)
class _Rules:
    stop_ids: list[int]
    max_new_tokens: int
    context: int | None
    sampling: SamplingOptions
    report: Callable[[int], Any]  # receives the number of replies just finished

    def limit(self, prompt: Prompt) -> int:
        return min(self.max_new_tokens, self.context - len(prompt)) if self.context else self.max_new_tokens

    def processors(self) -> LogitsProcessorList:
        """In the order that `generate` applies them."""
        options, steps = self.sampling, LogitsProcessorList()
        if options.repetition_penalty != 1:
            steps.append(transformers.RepetitionPenaltyLogitsProcessor(options.repetition_penalty))
        if options.temperature:
            steps.append(transformers.TemperatureLogitsWarper(options.temperature))
            if options.top_k:
                steps.append(transformers.TopKLogitsWarper(options.top_k))
            if options.top_p < 1:
                steps.append(transformers.TopPLogitsWarper(options.top_p))
            if options.min_p:
                steps.append(transformers.MinPLogitsWarper(options.min_p))
        return steps


def complete(
    model: nn.Module,
    prompts: Sequence[Sequence[int]],
    stop_ids: Sequence[int],
    *,
    max_new_tokens: int,
    sampling: SamplingOptions = GREEDY,
    batch_size: int | None = None,
    streamer: Any = None,
    progress: Progress = unreported,
) -> list[list[int]]:
    """The continuation of each prompt, without its stop token. It also ends where the model's context does.

    Under greedy decoding equal prompts are generated once. `streamer` is a transformers streamer, for one prompt.
    """
    bare = bare_model(model)
    done = 0

    def report(finished: int) -> None:
        nonlocal done
        done += finished
        progress(f"generated {done:,} of {len(distinct):,} replies")

    rules = _Rules(list(stop_ids), max_new_tokens, context_length(bare.config), sampling, report)
    rows = [tuple(prompt) for prompt in prompts]
    for number, row in enumerate(rows, 1):
        if not row:
            raise LoraFfnError(f"Prompt {number} is empty.")
        if rules.limit(row) < 1:
            raise LoraFfnError(
                f"Prompt {number} has {len(row):,} tokens, which leaves no room for a reply in the model's context "
                f"of {rules.context:,}. Shorten it."
            )
    if not rows:
        return []
    # Sorting puts rows with a common prefix side by side.
    keys = [(row, i if sampling.temperature else 0) for i, row in enumerate(rows)]
    distinct = sorted(set(keys))
    found: dict[tuple[Prompt, int], list[int]] = {}

    report(0)
    with _decoding(bare, sampling.seed), torch.autocast(bare.device.type, enabled=False):
        for members in _of_like_length([row for row, _ in distinct], min(max_new_tokens, _REPLY_TOKENS)):
            group = [distinct[i] for i in members]
            replies = _complete_group(bare, [row for row, _ in group], rules, batch_size, streamer)
            found.update(zip(group, replies, strict=True))
    return [list(found[key]) for key in keys]


def _of_like_length(prompts: list[Prompt], reply: int) -> Iterator[list[int]]:
    """The indices of sorted prompts, in groups that cost less padded to their longest than they would apart."""
    shared = _common(prompts[0], prompts[-1])
    group: list[int] = []
    tokens = 0
    for i in sorted(range(len(prompts)), key=lambda i: len(prompts[i])):
        length = len(prompts[i]) - shared
        if len(group) * length - tokens > _SPLIT_TOKENS + tokens // 2 + len(group) * reply:
            yield sorted(group)
            group, tokens = [], 0
        group.append(i)
        tokens += length
    yield sorted(group)


def _complete_group(
    model: PreTrainedModel, prompts: list[Prompt], rules: _Rules, batch_size: int | None, streamer: Any
) -> list[list[int]]:
    longest = max(len(prompt) + rules.limit(prompt) for prompt in prompts)
    fixed_rope = longest <= fixed_rope_length(model.config)
    if len(prompts) > 1 and fixed_rope:
        with suppress(Unsupported):
            size = batch_size or _rows_that_fit(model, longest - _common(prompts[0], prompts[-1]))
            return _complete_shared(model, prompts, rules, size)
    size = batch_size or _rows_that_fit(model, 4 * longest)  # the stock prefill holds every row's activations
    return _complete_stock(model, prompts, rules, size, fixed_rope, streamer)


def was_cut_off(model: nn.Module, prompt: Sequence[int], reply: Sequence[int], max_new_tokens: int) -> bool:
    """Whether `complete` ended the reply at the limit or at the end of the context, instead of at a stop token."""
    return len(reply) == max_new_tokens or len(prompt) + len(reply) == context_length(bare_model(model).config)


def reply_text(tokenizer: PreTrainedTokenizerBase, ids: Sequence[int]) -> str:
    """Special tokens stay, because they mark reasoning and tool calls."""
    return tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)


@contextmanager
def _decoding(model: PreTrainedModel, seed: int | None) -> Iterator[None]:
    """Eval mode and a blank generation config, since `generate` fills whatever is unset from the model's own."""
    modes = [(module, module.training) for module in model.modules()]
    own, model.generation_config = model.generation_config, GenerationConfig()
    model.eval()
    try:
        with torch.no_grad(), nullcontext() if seed is None else seeded(model.device, seed):
            yield
    finally:
        model.generation_config = own
        for module, training in modes:
            module.training = training


def _rows_that_fit(model: PreTrainedModel, tokens: int) -> int:
    config = model.config.get_text_config()
    width = sum(attention_widths(config, layer)[1] for layer in range(config.num_hidden_layers))
    row_bytes = 4 * (2 * width * tokens + 4 * config.vocab_size)
    return max(1, min(_MAX_ROWS, free_memory(model.device) // 3 // row_bytes))


def _common(first: Prompt, second: Prompt) -> int:
    """The length of the prefix that two prompts can share. Each keeps its last token, whose logits are needed."""
    return shared_length(first[:-1], second[:-1])


def _batches(prompts: list[Prompt], size: int) -> Iterator[tuple[list[Prompt], int]]:
    """Runs of sorted prompts, with the length of their shared prefix. A run ends where a long prefix does."""
    batch, shared = [prompts[0]], len(prompts[0]) - 1
    for prompt in prompts[1:]:
        common = min(shared, _common(batch[0], prompt))
        if len(batch) == size or (len(batch) - 1) * (shared - common) > _SPLIT_TOKENS:
            yield batch, shared
            batch, common = [], len(prompt) - 1
        batch.append(prompt)
        shared = common
    yield batch, shared


def _pad(prompts: list[Prompt], device: torch.device) -> tuple[Tensor, Tensor]:
    """Ids and positions, padded on the left with each row's first token, which a repetition penalty has seen anyway."""
    width = max(map(len, prompts))
    ids = [prompt[:1] * (width - len(prompt)) + prompt for prompt in prompts]
    positions = [[PADDING] * (width - len(prompt)) + list(range(len(prompt))) for prompt in prompts]
    return torch.tensor(ids, device=device), torch.tensor(positions, device=device)


def _complete_shared(model: PreTrainedModel, prompts: list[Prompt], rules: _Rules, size: int) -> list[list[int]]:
    prefix = SharedCache(model, rows=1)
    previous: Prompt = ()
    replies = []
    for batch, shared in _batches(prompts, size):
        prefix.rewind(min(shared, _common(previous, batch[0])))
        if prefix.length < shared:
            ids, positions = _pad([batch[0][:shared]], model.device)
            prefix.feed(ids[:, prefix.length :], positions[:, prefix.length :])
        previous = batch[0]
        replies += _decode(SharedCache(model, len(batch), prefix), batch, shared, rules)
    return replies


def _decode(cache: SharedCache, prompts: list[Prompt], shared: int, rules: _Rules) -> list[list[int]]:
    ids, positions = _pad(prompts, cache.model.device)
    positions = positions.masked_fill(positions < shared, PADDING)[:, shared:]
    processors = rules.processors()
    replies: list[list[int]] = [[] for _ in prompts]
    rows = list(range(len(prompts)))
    while rows:
        logits = processors(ids, cache.feed(ids[:, -positions.shape[1] :], positions).float())
        tokens = logits.softmax(-1).multinomial(1) if rules.sampling.temperature else logits.argmax(-1, keepdim=True)
        ids, positions = torch.cat([ids, tokens], dim=1), positions[:, -1:] + 1
        finished = []
        for row, token in zip(rows, tokens[:, 0].tolist(), strict=True):
            if token not in rules.stop_ids:
                replies[row].append(token)
            finished.append(token in rules.stop_ids or len(replies[row]) == rules.limit(prompts[row]))
        if any(finished):
            rules.report(sum(finished))
            order = cache.drop(torch.tensor(finished, device=ids.device))
            ids, positions, rows = ids[order], positions[order], [rows[i] for i in order.tolist()]
    return replies


def _complete_stock(
    model: PreTrainedModel, prompts: list[Prompt], rules: _Rules, size: int, fixed_rope: bool, streamer: Any
) -> list[list[int]]:
    def group(i: int) -> tuple[int, int]:
        return rules.limit(prompts[i]), 0 if fixed_rope else len(prompts[i])

    replies = {}
    for (limit, _), members in groupby(sorted(range(len(prompts)), key=lambda i: len(prompts[i])), key=group):
        rows = list(members)
        for batch in (rows[start : start + size] for start in range(0, len(rows), size)):
            ids, positions = _pad([prompts[i] for i in batch], model.device)
            output = model.generate(
                input_ids=ids,
                attention_mask=(positions != PADDING).long(),
                max_new_tokens=limit,
                eos_token_id=rules.stop_ids or None,
                pad_token_id=next(iter(rules.stop_ids), 0),
                logits_processor=rules.processors(),
                use_cache=True,
                streamer=streamer,
                **({"do_sample": True, "top_k": 0} if rules.sampling.temperature else {}),
            )
            for i, tokens in zip(batch, output[:, ids.shape[1] :].tolist(), strict=True):
                replies[i] = list(takewhile(lambda token: token not in rules.stop_ids, tokens))
            rules.report(len(batch))
    return [replies[i] for i in range(len(prompts))]
