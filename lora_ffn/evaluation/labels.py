"""Answers from a small set of labels: each label's accuracy, and what it is mistaken for."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lora_ffn.evaluation.metrics import SHARE, Estimate

MOST_LABELS = 200
LONGEST_LABEL = 80  # characters


@dataclass(frozen=True)
class Label:
    rows: int
    """The prompts that should get this label."""
    accuracy: float


@dataclass(frozen=True)
class Confusion:
    expected: str
    predicted: str
    rows: int


def are_labels(references: Sequence[str]) -> bool:
    """Short lines, of which at least half repeat. A hundred rows may show each of 77 labels only once or twice."""
    counts = Counter(references)
    if not 2 <= len(counts) <= MOST_LABELS or any(not 0 < len(x) <= LONGEST_LABEL or "\n" in x for x in counts):
        return False
    return 2 * sum(count == 1 for count in counts.values()) <= len(references)


def expected_labels(texts: Sequence[str], references: Sequence[Sequence[str]]) -> list[str]:
    """Of a prompt with several, the one that the reply gives, or else the first."""
    return [text if text in choices else choices[0] for text, choices in zip(texts, references, strict=True)]


def label_scores(texts: Sequence[str], expected: Sequence[str]) -> dict[str, Label]:
    """The worst first."""
    rows, right = Counter(expected), Counter(a for a, b in zip(expected, texts, strict=True) if a == b)
    labels = {label: Label(count, right[label] / count) for label, count in rows.items()}
    return dict(sorted(labels.items(), key=lambda item: (item[1].accuracy, -item[1].rows, item[0])))


def confusions(texts: Sequence[str], expected: Sequence[str]) -> list[Confusion]:
    """The commonest first."""
    wrong = Counter((a, b) for a, b in zip(expected, texts, strict=True) if a != b)
    return [Confusion(*pair, count) for pair, count in wrong.most_common()]


def label_accuracy(texts: Sequence[str], expected: Sequence[str], units: Sequence[int]) -> Estimate:
    """The mean of the labels' accuracies, in which a rare label counts as much as a common one."""
    _, label, sizes = np.unique(np.array(expected, dtype=object), return_inverse=True, return_counts=True)
    right = np.array([a == b for a, b in zip(expected, texts, strict=True)])
    weights = 1 / (sizes[label] * len(sizes))
    value = float(np.mean(np.bincount(label, right) / sizes))
    # The labels' sizes are taken as given: leaving out a label's only row would drop the label.
    unit = np.unique(units, return_inverse=True)[1]
    influence = np.bincount(unit, weights * (right - value))
    return Estimate(value, value + len(influence) * influence, SHARE)
