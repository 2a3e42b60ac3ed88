"""One reward, called as TRL's GRPOTrainer calls it."""

import asyncio
import inspect
import math
import threading
import traceback
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

from lora_ffn.data.conversation import Conversation, last_text
from lora_ffn.data.rows.keys import structure
from lora_ffn.data.rows.messages import looks_like_messages
from lora_ffn.errors import LoraFfnError
from lora_ffn.terminal import printable, shortened

Function = Callable[..., Any]
"""`f(prompts, completions, completion_ids, **columns) -> list[float | None]`, which may be async."""
ARGUMENTS = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")


class RewardError(LoraFfnError):
    """A reward failed, or returned what is no score."""


@dataclass(frozen=True)
class Attempt:
    """A reply to be scored."""

    row: Conversation
    number: int
    """The row's, among those that were read. Counted from 1."""
    ids: list[int]
    """With the stop token, if one ended the reply."""
    text: str
    answer: str
    """The text without reasoning or the template's markup."""
    expected: str
    """The same of the row's own reply, if it has one."""


def place_of(row: Conversation, number: int) -> str:
    return f'row {number:,} ("{printable(shortened(last_text(row.prompt), 60))}")'


@dataclass(frozen=True)
class Reward:
    name: str
    function: Function
    weight: float = 1.0
    builtin: bool = False
    """`function` takes one reply's answer and the row's."""

    @cached_property
    def _parameters(self) -> list[inspect.Parameter]:
        return [] if self.builtin else list(inspect.signature(self.function).parameters.values())

    @property
    def needed_columns(self) -> list[str]:
        named = (
            p for p in self._parameters if p.default is p.empty and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
        )
        return [parameter.name for parameter in named if parameter.name not in ARGUMENTS]

    def __call__(self, attempts: Sequence[Attempt], **others: Any) -> list[float | None]:
        """A score for each, or None where the reward does not apply. `others` are the rest of `ARGUMENTS`."""
        try:
            result = self._call(attempts, others)
        except (Exception, SystemExit) as error:
            raise RewardError(self._failure(attempts, others, error)) from error
        scores = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(scores, list | tuple) or len(scores) != len(attempts):
            got = f"{len(scores):,} scores" if isinstance(scores, list | tuple) else _shown(scores)
            raise RewardError(
                f"The reward {self.name} returned {got} for {len(attempts):,} completions, the first of them to "
                f"{place_of(attempts[0].row, attempts[0].number)}. It must return a list with a score for each."
            )
        return [self._checked(score, attempt) for score, attempt in zip(scores, attempts, strict=True)]

    def _call(self, attempts: Sequence[Attempt], others: dict[str, Any]) -> Any:
        if self.builtin:
            return [self.function(attempt.answer, attempt.expected) for attempt in attempts]
        arguments = _arguments(attempts, self.needed_columns) | others
        if not any(parameter.kind == parameter.VAR_KEYWORD for parameter in self._parameters):
            arguments = {p.name: arguments[p.name] for p in self._parameters if p.name in arguments}
        result = self.function(**arguments)
        return (
            asyncio.run_coroutine_threadsafe(result, _event_loop()).result() if inspect.iscoroutine(result) else result
        )

    def _failure(self, attempts: Sequence[Attempt], others: dict[str, Any], error: BaseException) -> str:
        """Finds the row by calling the function again on each row's replies alone."""
        where = f"a batch of {len(attempts):,} completions, but on none of its rows alone"
        for number in dict.fromkeys(attempt.number for attempt in attempts):
            own = [attempt for attempt in attempts if attempt.number == number]
            try:
                self._call(own, others)
            except (Exception, SystemExit) as again:
                where, error = place_of(own[0].row, number), again
                break
        frames = traceback.extract_tb(error.__traceback__)
        source = getattr(getattr(self.function, "__code__", None), "co_filename", None)
        frame = next((frame for frame in reversed(frames) if frame.filename == source), frames[-1])
        line = "" if self.builtin else f" ({frame.filename}, line {frame.lineno})"
        return f"The reward {self.name} failed on {where}: {type(error).__name__}: {printable(str(error))}{line}."

    def _checked(self, score: Any, attempt: Attempt) -> float | None:
        try:
            if score is None or math.isfinite(score):
                return score if score is None else float(score)
        except (TypeError, ValueError, OverflowError, RuntimeError):
            pass
        raise RewardError(
            f"The reward {self.name} returned {_shown(score)} for {place_of(attempt.row, attempt.number)}, to the "
            f"reply {_shown(attempt.text)}. A score must be a finite number, or None where the reward does not apply."
        )


def _shown(value: Any) -> str:
    return printable(shortened(repr(value), 60))


def _arguments(attempts: Sequence[Attempt], needed: list[str]) -> dict[str, list[Any]]:
    """Copies, so that one reward cannot change what another sees. A row without a column has None there."""
    names = dict.fromkeys([*needed, *(name for attempt in attempts for name in attempt.row.columns)])
    arguments = {name: [deepcopy(attempt.row.columns.get(name)) for attempt in attempts] for name in names}
    arguments |= {"prompts": [], "completions": [], "completion_ids": [list(attempt.ids) for attempt in attempts]}
    for attempt in attempts:
        messages = [{k: v for k, v in message.items() if k != "weight"} for message in deepcopy(attempt.row.prompt)]
        as_chat = _is_chat(attempt.row.columns)
        arguments["prompts"].append(messages if as_chat else last_text(messages))
        arguments["completions"].append([{"role": "assistant", "content": attempt.text}] if as_chat else attempt.text)
    return arguments


def _is_chat(columns: dict[str, Any]) -> bool:
    """Whether the row gives its prompt as messages."""
    values = [columns["prompt"]] if columns.get("prompt") else columns.values()
    return any(looks_like_messages(structure(value)) for value in values)


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for the whole process, because clients bind to a loop, and on a thread, because a notebook runs its own."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
