"""The model that a run starts from, without a second copy of it."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import islice

import torch
from torch import Tensor

from lora_ffn.data.corpus import Corpus
from lora_ffn.data.example import Example
from lora_ffn.engine.batch import Policy


class Reference:
    """The base, or else the adapter whose `parameters` have their present values."""

    def __init__(self, policy: Policy, parameters: Iterable[Tensor] = ()) -> None:
        self.policy = policy
        self.start = {parameter: parameter.detach().clone() for parameter in parameters}

    @torch.no_grad()
    def logprobs(self, examples: Sequence[Example]) -> list[Tensor]:
        if not self.start:
            return self.policy.logprobs(examples, adapter=None)
        parameters = list(self.start)
        trained = [parameter.clone() for parameter in parameters]
        try:
            torch._foreach_copy_(parameters, list(self.start.values()))
            return self.policy.logprobs(examples)
        finally:
            torch._foreach_copy_(parameters, trained)


class ReferenceSums:
    """The reference's log-probabilities of a corpus's replies, each computed once, when it is first needed.

    Rounding depends on which rows share a pass. So a row is always computed with the others of its part, which keeps a
    resumed run equal to an unbroken one. Nothing is written to disk, where it could go stale.
    """

    def __init__(self, reference: Reference, corpus: Corpus, parts: Callable[[], Iterable[Sequence[int]]]) -> None:
        self.reference, self.corpus, self.parts = reference, corpus, parts
        self.known: dict[int, list[float]] = {}

    @cached_property
    def _part_of(self) -> dict[int, Sequence[int]]:
        return {row: part for part in self.parts() for row in part}

    def __call__(self, rows: Sequence[int]) -> list[list[float]]:
        """For each of these rows, a sum for each of its examples."""
        for row in rows:
            if row not in self.known:
                groups = {member: self.corpus[member] for member in self._part_of[row]}
                found = self.reference.logprobs([example for group in groups.values() for example in group])
                sums = iter(torch.stack([logprobs.sum() for logprobs in found]).tolist())
                self.known |= {member: list(islice(sums, len(group))) for member, group in groups.items()}
        return [self.known[row] for row in rows]
