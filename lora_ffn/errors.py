"""The error that users are meant to read."""

from collections.abc import Iterable
from difflib import get_close_matches


class LoraFfnError(Exception):
    """Bad input or an impossible request. The message names the thing, the place and the fix."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence naming the choice nearest to `word`, with a leading space, or nothing if none is near."""
    nearest = get_close_matches(word, list(choices), n=1)
    return f' Did you mean "{nearest[0]}"?' if nearest else ""
