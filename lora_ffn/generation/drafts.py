"""Guess a reply's next tokens from what followed the same tokens before: in its own text, and in other replies.

A pass over a few rows waits for the weights, so further tokens in it cost little. The sampler feeds the guesses with
each row's last token, and keeps those that the model then chooses itself. A guess can save a pass, and no more.
"""

from collections import Counter
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from lora_ffn.generation.choose import Completion, Prompt

MOST_ROWS = 32  # a pass over more is bound by arithmetic
MOST_TOKENS = 8  # for one reply in one pass
PASS_COST, GUESSING_COST = 24, 4  # in tokens: of a pass beside its tokens, and of having guesses in it at all
ORDERS = (1, 2, 4)  # how many tokens before it must be the same
PROMPT_TOKENS = 512  # the end of a prompt that is searched
MOST_CONTEXTS = 2**15  # remembered from all replies together
_LONGEST_STREAK = 4
_MOST_TRIES = 256  # of a kind that count, so that a server follows a change in its traffic

Followers = dict[Prompt, tuple[int, int]]  # a context's latest next token, and how many times in a row it was that
Kind = tuple[bool, int, int]  # of a guess: whether from the reply's own text, its order and its streak


@dataclass
class _Text:
    tokens: list[int] = field(default_factory=list)
    followers: Followers = field(default_factory=dict)
    replied: int = 0


class Drafter:
    """It counts how often each kind of guess comes true, and so stops guessing at text that it cannot foresee."""

    def __init__(self, stop_ids: Container[int]) -> None:
        self.stop_ids = stop_ids
        self._replies: Followers = {}
        self._texts = WeakKeyDictionary[Completion, _Text]()
        self._hits, self._tries = Counter[Kind](), Counter[Kind]()

    def draft(self, completion: Completion, rows: int) -> list[int]:
        """Those next tokens that are likely enough to repay their place in a pass over so many `rows`."""
        if rows > MOST_ROWS or (completion.finished and completion not in self._texts):
            return []
        text, draft, chance = self._read(completion), list[int](), 1.0
        room = 0 if completion.finished else min(MOST_TOKENS, completion.limit - len(completion.tokens) - 1)
        while len(draft) < room:
            guesses = self._guesses(text, text.tokens[-max(ORDERS) :] + draft)
            share, token = max(((self._share(kind), token) for kind, token in guesses), default=(0, 0))
            chance *= share
            if chance * (rows + GUESSING_COST + PASS_COST) <= rows + GUESSING_COST or token in self.stop_ids:
                break
            draft.append(token)
        return draft

    def _share(self, kind: Kind) -> float:
        return self._hits[kind] / (self._tries[kind] + 1)

    def _guesses(self, text: _Text, tokens: Sequence[int]) -> Iterator[tuple[Kind, int]]:
        for context in _contexts(tokens):
            for followers in (text.followers, self._replies):
                if found := followers.get(context):
                    yield (followers is text.followers, len(context), found[1]), found[0]

    def _read(self, completion: Completion) -> _Text:
        """Learn from the tokens that are new."""
        if not (text := self._texts.get(completion)):
            text = self._texts[completion] = _Text()
            for token in completion.prompt[-PROMPT_TOKENS:]:
                _append(text, token)
        if len(self._replies) > MOST_CONTEXTS:
            self._replies.clear()
        for token in completion.tokens[text.replied :]:
            for kind, guess in self._guesses(text, text.tokens):
                self._tries[kind] += 1
                self._hits[kind] += guess == token
                if self._tries[kind] > _MOST_TRIES:
                    self._tries[kind] //= 2
                    self._hits[kind] //= 2
            _append(text, token, self._replies)
        text.replied = len(completion.tokens)
        if completion.finished:
            del self._texts[completion]
        return text


def _contexts(tokens: Sequence[int]) -> list[Prompt]:
    return [tuple(tokens[-order:]) for order in ORDERS if order <= len(tokens)]


def _append(text: _Text, token: int, *others: Followers) -> None:
    for context in _contexts(text.tokens):
        for followers in (text.followers, *others):
            latest, streak = followers.get(context, (token, 0))
            followers[context] = token, min(streak + 1, _LONGEST_STREAK) if latest == token else 1
    text.tokens.append(token)
