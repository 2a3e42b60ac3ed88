"""The unit that the engines train on."""

from dataclasses import dataclass

IGNORE = -100


@dataclass(frozen=True)
class Example:
    """Token ids through the last learned token.

    `labels[i]` is `input_ids[i]` where that token is learned and `IGNORE` elsewhere. The first token is never learned.
    """

    input_ids: list[int]
    labels: list[int]

    @property
    def label_count(self) -> int:
        return len(self.labels) - self.labels.count(IGNORE)
