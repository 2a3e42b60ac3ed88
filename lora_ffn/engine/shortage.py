"""The limits that running out of memory sets for a while."""

import sys
from dataclasses import dataclass

PATIENCE = 8  # calls without a shortage, after which the next one is taken for a new one


@dataclass
class Shortage:
    """One long row, or another program, should not slow the rest of the run.

    So the limits last for one call at first, and twice as long each time that lifting them fails.
    """

    pass_tokens: int = sys.maxsize
    kept_tokens: int = sys.maxsize
    lasts: int = 0
    left: int = -PATIENCE  # calls until the limits are lifted, and negative from then on

    def lower(self, *, pass_tokens: int = sys.maxsize, kept_tokens: int = sys.maxsize) -> None:
        if self.left <= 0:
            self.left = self.lasts = 2 * self.lasts if self.left > -PATIENCE else 1
        self.pass_tokens, self.kept_tokens = min(self.pass_tokens, pass_tokens), min(self.kept_tokens, kept_tokens)

    def succeeded(self) -> None:
        self.left -= 1
        if self.left <= 0:
            self.pass_tokens = self.kept_tokens = sys.maxsize
