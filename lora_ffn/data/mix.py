"""Several sources of rows, trained on in set proportions."""

from collections.abc import Sequence

import numpy as np

from lora_ffn.data.corpus import Corpus
from lora_ffn.errors import LoraFfnError

MOST_ROWS = 50_000_000  # in an epoch, repeats included
MANY_REPEATS = 10


def split_each(corpus: Corpus, fraction: float, seed: int, max_rows: int) -> tuple[Corpus, Corpus]:
    """As `Corpus.split`, from each source in turn, so that a small one has held-out rows too."""
    sources = corpus.by_source()
    drawn = [
        corpus.select(rows).split(fraction, seed, max(1, max_rows // len(sources)))[1] for rows in sources.values()
    ]
    held_out = np.isin(corpus.groups, np.concatenate([own.groups for own in drawn]))  # sources may share a prompt
    return corpus.select(np.flatnonzero(~held_out)), corpus.select(np.flatnonzero(held_out))


def mixed(corpus: Corpus, weights: Sequence[float], names: Sequence[str], seed: int) -> tuple[Corpus, list[str]]:
    """The smallest epoch that has every row and gives each source its share, evenly interleaved, and any notices.

    The rows of a source differ by at most one in how often they are repeated.
    """
    sources = corpus.by_source()
    if empty := [name for number, name in enumerate(names, 1) if number not in sources]:
        raise LoraFfnError(f"{empty[0]} has no row to train on. Leave it out of --data and --data-weights.")
    scale = max(len(rows) / weight for rows, weight in zip(sources.values(), weights, strict=True))
    if not scale * sum(weights) <= MOST_ROWS:
        raise LoraFfnError(
            f"With these --data-weights, an epoch that holds every row would have more than {MOST_ROWS:,} rows. "
            "Give the largest source more weight, or use fewer of its rows."
        )
    chosen, places, notices = [], [], []
    for rows, weight, name in zip(sources.values(), weights, names, strict=True):
        repeats, rest = divmod(count := round(scale * weight), len(rows))
        extra = np.sort(np.random.RandomState(np.random.SeedSequence(seed).generate_state(4)).permutation(rows)[:rest])
        chosen += [np.tile(rows, repeats), extra]
        places.append((np.arange(count) + 0.5) / count)
        if repeats >= MANY_REPEATS:
            notices.append(f"Each row of {name} comes about {repeats:,} times an epoch, and may be learned by heart.")
    return corpus.select(np.concatenate(chosen)[np.argsort(np.concatenate(places), kind="stable")]), notices
