"""The one sampler: a running batch that requests join and leave between steps."""

import logging
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, islice

import torch
from torch import nn

from lora_ffn.data.chat.tokens import shared_length
from lora_ffn.engine.base import Engine
from lora_ffn.engine.contention import yield_if_contended
from lora_ffn.engine.fast import FastEngine, fast_patches
from lora_ffn.engine.kernels.frozen import is_frozen_linear
from lora_ffn.engine.kernels.token_rows import all_logits, frozen_part
from lora_ffn.engine.patching import Patch, patched
from lora_ffn.errors import LoraFfnError
from lora_ffn.generation.cache import SharedCache, Span, Unsupported, attention_windows
from lora_ffn.generation.choose import Choice, Completion, Prompt, extend
from lora_ffn.generation.drafts import Drafter
from lora_ffn.generation.stock import finish_together
from lora_ffn.model.hardware import free_memory, is_out_of_memory, release_cached_memory
from lora_ffn.model.layout import attention_widths, bare_model, find_layout, layer_config
from lora_ffn.model.load import fixed_rope_length

MAX_ROWS = 256
SPLIT_TOKENS = 1024  # letting the batch run empty costs about as much as computing this many tokens
PASS_TOKENS, FEWEST_PASS_TOKENS = 2048, 64  # of prompts
_PASS_SCORES = 2**25
_GUESS_TOKENS = 16  # a guess has logits, and so takes the memory of so many prompt tokens
_PREFIX_GAIN = 16  # a prefix that saves fewer tokens is not worth its pass
_ONLINE_PREFIX_GAIN = 64  # the same, where that is a guess about requests to come


class DoesNotFit(LoraFfnError):
    """One reply ran out of memory by itself. `drop` it, and the others can go on."""

    def __init__(self, completion: Completion) -> None:
        super().__init__(
            f"Out of memory in the reply to one prompt of {len(completion.prompt):,} tokens. "
            "Shorten it, lower --max-new-tokens, or pass --quantize nf4."
        )
        self.completion = completion


@dataclass(eq=False)
class _Row:
    completion: Completion
    overlap: int
    """The tokens that its prompt can share with the one added before it."""
    repeats: bool
    """That prompt is the same."""
    place: int | None = None
    """Which of the cache's rows holds its keys and values."""
    cached: int = 0
    shared: int = 0
    """How many of the `cached` tokens are the prefix's."""
    draft: Sequence[int] = ()
    """Guesses at the tokens that its reply goes on with."""

    def pending(self) -> Sequence[int]:
        prompt, tokens = self.completion.prompt, self.completion.tokens
        return [*prompt[self.cached :], *tokens[max(0, self.cached - len(prompt)) :]]


def common_length(first: Prompt, second: Prompt) -> int:
    """The length of the prefix that two prompts can share. Each keeps its last token, whose logits are needed."""
    return shared_length(first[:-1], second[:-1])


class Sampler:
    """`add` requests at any time, and call `step` while it is `busy`. They start in the order that they were added.

    Equal prompts that run together are computed once, and so is a prefix that neighbouring requests share. The cache
    outlives a step, so the weights must not change under a sampler. The model is the stock model between steps.
    """

    def __init__(
        self,
        model: nn.Module,
        stop_ids: Sequence[int],
        *,
        rows: int | None = None,
        engine: Engine | None = None,
        online: bool = False,
    ) -> None:
        """`rows` is the most that run at once, by default what fits in memory. An `engine` lends its arithmetic.

        `online` requests come one by one: what two in a row share is kept for the next, and none waits for a prefix.
        """
        self.model, self.stop_ids, self.online = bare_model(model), list(stop_ids), online
        self.rows, self.pass_tokens = rows or MAX_ROWS, PASS_TOKENS
        self.memory = None if rows else free_memory(self.model.device) // 3
        self.poll: Callable[[], None] = engine.poll if engine else lambda: None
        self.waiting: deque[_Row] = deque()
        self.running: list[_Row] = []
        self.rope_length = fixed_rope_length(self.model.config)
        self.windows: list[int | None] = []  # empty for a model that needs the stock cache
        if engine is None or (isinstance(engine, FastEngine) and engine.trees):
            with suppress(Unsupported):
                self.windows = attention_windows(self.model)
        self._engine, self._patches = engine, dict[bool, list[Patch]]()
        self._last: Prompt = ()
        self._drafter = Drafter(self.stop_ids)
        config = self.model.config.get_text_config()
        self._heads = getattr(layer_config(config, 0), "num_attention_heads", None) or 1
        self._token_bytes = 8 * sum(attention_widths(config, layer)[1] for layer in range(config.num_hidden_layers))
        self._logit_bytes = 32 * config.vocab_size
        self._forget()

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.running)

    def add(self, completion: Completion) -> None:
        """Its prompt and its limit must not be empty, and must fit the model's context together."""
        prompt = completion.prompt
        self.waiting.append(_Row(completion, common_length(self._last, prompt), prompt == self._last))
        self._last = prompt

    def drop(self, completion: Completion) -> None:
        """Give up a request between steps, whether or not it has begun."""
        self.waiting = deque(row for row in self.waiting if row.completion is not completion)
        self.running = [row for row in self.running if row.completion is not completion]

    def step(self) -> list[Completion]:
        """One forward pass, or with the stock cache one whole batch. Returns the completions that it finished."""
        while True:
            self.poll()
            yield_if_contended()
            stock = not self.running and self._needs_stock(self.waiting[0])
            try:
                no_autocast = torch.autocast(self.model.device.type, enabled=False)
                with patched(self._arithmetic(stock)), torch.no_grad(), no_autocast:
                    self._stock_step() if stock else self._shared_step()
                break
            except Unsupported:
                self.windows, failed = [], 0
            except RuntimeError as error:  # leaving the handler frees the tensors that its traceback holds
                if not is_out_of_memory(error):
                    raise
                failed = max(1, len(self.running))
            finished = self._retire()
            self.waiting.extendleft(reversed(self.running))
            self._forget()
            if failed:
                self._use_less_memory(failed)
            if finished:
                return finished
        return self._retire()

    def _retire(self) -> list[Completion]:
        finished = [row.completion for row in self.running if row.completion.finished]
        self.running = [row for row in self.running if not row.completion.finished]
        return finished

    def _forget(self) -> None:
        """Replies that have begun keep their tokens, which are computed again like a prompt's."""
        self.running, self._held, self._prefix = [], dict[Prompt, _Row](), Prompt()
        self._cache = SharedCache(self.model, self.windows, SharedCache(self.model, self.windows))

    def _use_less_memory(self, rows: int) -> None:
        if rows == 1 and self.pass_tokens <= FEWEST_PASS_TOKENS:
            raise DoesNotFit(self.waiting[0].completion)
        self.rows, self.pass_tokens = rows // 2 or self.rows, max(FEWEST_PASS_TOKENS, self.pass_tokens // 2)
        release_cached_memory(self.model.device)
        logging.getLogger(__name__).warning(
            "Out of memory. Going on with %d replies and %d prompt tokens at a time.", self.rows, self.pass_tokens
        )

    def _arithmetic(self, stock: bool) -> list[Patch]:
        if stock not in self._patches:
            patches: list[Patch] = [(module, "training", False) for module in self.model.modules()]
            if isinstance(self._engine, FastEngine) and self._engine.trees != stock:
                patches += self._engine.arithmetic(fixed=True)
            elif self._engine is None or isinstance(self._engine, FastEngine):
                with suppress(LoraFfnError):  # a model with no FFN that we know can still answer
                    patches += fast_patches(self.model, find_layout(self.model), trees=not stock, fixed=True)
            # As in the engine, whatever the family does to the logits next is done in float32.
            if is_frozen_linear(frozen_part(head := self.model.get_output_embeddings())):
                patches.append((head, "forward", partial(all_logits, head)))
            self._patches[stock] = patches
        return self._patches[stock]

    def _needs_stock(self, row: _Row) -> bool:
        return not self.windows or _longest(row) > self.rope_length

    def _fit(self, tokens: int) -> int:
        """How many rows of this many tokens may run. A power of two, so free memory seldom changes the rounding."""
        if self.memory is None:
            return self.rows
        fitting = max(1, self.memory // (tokens * self._token_bytes + self._logit_bytes))
        return min(self.rows, 1 << fitting.bit_length() - 1)

    def _stock_step(self) -> None:
        def kind(row: _Row) -> tuple[int, int]:
            """RoPE that follows the length would let a longer row change the others."""
            own = row.completion
            return own.limit - len(own.tokens), _longest(row) if _longest(row) > self.rope_length else 0

        alike = [row for row in islice(self.waiting, 4 * MAX_ROWS) if kind(row) == kind(self.waiting[0])]
        self.running = alike[: self._fit(4 * max(map(_longest, alike)))]  # its prefill holds every row's activations
        for row in self.running:
            self.waiting.remove(row)
        finish_together(self.model, [row.completion for row in self.running], self.stop_ids, self.poll)

    def _shared_step(self) -> None:
        self._admit()
        placed = _placed(self._spans())
        logits = self._cache.feed([span for span, _ in placed], [rows[0].place for _, rows in placed])
        choices, ready, first = [], [], 0
        for place, (span, rows) in enumerate(placed):
            for row in rows:
                row.place, row.cached, row.shared = place, span.start + len(span.tokens), span.shared
                if not row.pending():
                    ready.append(row)
                    choices += [Choice(row.completion, first + i, row.draft[:i]) for i in range(span.guessed + 1)]
            first += span.guessed + 1
        self._held = {row.completion.prompt: row for row in ready}
        if choices:
            extend(choices, logits, self.stop_ids)
        for row in ready:  # what the cache holds of wrong guesses is overwritten before anything reads it
            row.cached = len(row.completion.prompt) + len(row.completion.tokens) - 1
            row.draft = self._drafter.draft(row.completion, len(self.running))

    def _spans(self) -> list[tuple[Span, list[_Row]]]:
        """The next pass's tokens, each span with the rows that it serves."""
        budget = self._budget(max(map(_longest, self.running)))
        guesses = budget // _GUESS_TOKENS
        leaders: dict[object, tuple[Span, list[_Row]]] = {}
        for row in self.running:
            key = row if row.completion.tokens else row.completion.prompt
            if key in leaders:
                leaders[key][1].append(row)
            elif len(pending := row.pending()) == 1:
                draft = row.draft[:guesses]
                leaders[key] = Span([*pending, *draft], row.cached, row.shared, len(draft)), [row]
                guesses -= len(draft)
            elif budget > 0:
                leaders[key] = Span(pending[:budget], row.cached, row.shared), [row]
                budget -= len(pending) - 1
        return list(leaders.values())

    def _budget(self, context: int) -> int:
        """The most prompt tokens in a pass."""
        return max(1, min(self.pass_tokens, _PASS_SCORES // (self._heads * context)))

    def _admit(self) -> None:
        tokens = max((_longest(row) - row.shared for row in self.running), default=0)
        while self.waiting and len(self.running) < self._fit(tokens) and not self._needs_stock(row := self.waiting[0]):
            prompt = row.completion.prompt
            twin = None if row.completion.tokens else self._held.get(prompt)
            if twin and self._prefix[: twin.shared] == prompt[: twin.shared]:
                row.place, row.cached, row.shared = twin.place, len(prompt) - 1, twin.shared
            elif self._share_prefix(prompt):
                row.place, row.shared = None, shared_length(self._prefix, prompt[:-1])
                row.cached = row.shared
            else:
                return
            tokens = max(tokens, _longest(row) - row.shared)
            if len(self.running) >= self._fit(tokens):
                return
            self.running.append(self.waiting.popleft())

    def _share_prefix(self, prompt: Prompt) -> bool:
        """Make the prefix what saves most for the waiting rows. False if they had better wait until it can change."""
        have = shared_length(self._prefix, prompt[:-1])
        others = (row.overlap for row in islice(self.waiting, 1, MAX_ROWS) if not row.repeats)
        lengths = enumerate(accumulate(others, min, initial=len(prompt) - 1))
        gain, length = max((count * (length - have), length) for count, length in lengths)
        least = SPLIT_TOKENS if self.running else _PREFIX_GAIN
        if self.online:
            overlap, least = self.waiting[0].overlap, _ONLINE_PREFIX_GAIN
            gain, length = max((gain, length), (overlap - have, overlap))
        if gain <= least:
            return True
        if any(row.shared > have for row in self.running):
            return self.online
        assert self._cache.prefix
        for start in range(have, length, step := self._budget(length)):
            self._cache.prefix.feed([Span(prompt[start : min(start + step, length)], start)])
        self._prefix = prompt[:length]
        return True


def _longest(row: _Row) -> int:
    return len(row.completion.prompt) + row.completion.limit


def _placed(work: list[tuple[Span, list[_Row]]]) -> list[tuple[Span, list[_Row]]]:
    """In the cache's order: replies first, as many as can in the place that they have, then parts of prompts."""
    single = [item for item in work if len(item[0].tokens) == 1 + item[0].guessed]
    staying = {item[1][0].place: item for item in single if item[1][0].place in range(len(single))}
    moving = (item for item in single if staying.get(item[1][0].place) is not item)
    longer = [item for item in work if len(item[0].tokens) > 1 + item[0].guessed]
    longer.sort(key=lambda item: len(item[0].tokens))
    return [staying.get(place) or next(moving) for place in range(len(single))] + longer
