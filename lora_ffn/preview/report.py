"""What a data set would teach, and whether `train` would take it."""

from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import numpy as np
from rich.bar import Bar
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from lora_ffn.config.train import TrainConfig
from lora_ffn.data.build import count_rows, quoted
from lora_ffn.data.corpus import Corpus
from lora_ffn.data.example import IGNORE, Example
from lora_ffn.data.prepare import PreparedData, prepare
from lora_ffn.data.rows.kinds import ROW_NAMES
from lora_ffn.distributed.world import World
from lora_ffn.engine.tree import tree_size
from lora_ffn.loading.arguments import resolve_args
from lora_ffn.model.hardware import default_device
from lora_ffn.objectives.table import asked_rows
from lora_ffn.preview.token_check import check_tokens
from lora_ffn.terminal import printable_lines, shortened
from lora_ffn.training.job import plan_job
from lora_ffn.training.trackers import check_installed

BINS = 8
SAMPLED_STEPS = 50
LONGEST_RUN = 600  # characters


@dataclass(frozen=True)
class DataPreview:
    """`rich.print(preview)` shows what `lora-ffn data` does."""

    data: PreparedData
    examples: list[list[tuple[str, bool]]]
    """The examples of the first rows, as runs of text and whether each is learned."""
    titles: list[str]
    """For each of them: "Example 1", or "Row 1, chosen"."""
    histogram: list[tuple[int, int, int]]
    """The fewest and most tokens of each bin, and its number of rows."""
    duplicates: int
    """Rows with the same tokens as an earlier one."""
    overlap: int
    """Held-out rows whose prompt is also trained on."""
    batch_size: int
    shared: float
    """The share of tokens that prefix sharing saves, on a sample of steps."""

    def __rich__(self) -> RenderableType:
        parts: list[RenderableType] = []
        marks = {"replies": " (learned tokens are in ⟦ ⟧)", "prompts": ""}.get(self.data.kind, " (the reply is in ⟦ ⟧)")
        for title, runs in zip(self.titles, self.examples, strict=True):
            parts += [Text(title + marks, "bold"), _marked(runs), ""]
        bars = Table("Tokens", "Rows", "", box=None, pad_edge=False)
        bars.columns[0].justify = bars.columns[1].justify = "right"
        most = max(count for _, _, count in self.histogram)
        for low, high, count in self.histogram:
            bars.add_row(f"{low:,}–{high:,}" if low < high else f"{low:,}", f"{count:,}", Bar(most, 0, count, width=40))
        facts = Table.grid(padding=(0, 2))
        for name, value in self._facts().items():
            facts.add_row(Text(name, "bold"), Text(value))
        return Group(*parts, bars, "", facts)

    def _facts(self) -> dict[str, str]:
        data, train = self.data, self.data.train
        tokens, learned = int(train.tokens.sum()), int(train.label_counts.sum())
        sides = f": {train.good.count(True):,} good and {train.good.count(False):,} bad" * (data.kind == "labelled")
        return {
            **({"Kind": ROW_NAMES[data.kind] + sides} if data.kind != "replies" else {}),
            "Rows": f"{len(train):,} to train on, {len(data.held_out or ()):,} held out"
            + " (the generated demo task: no --data was given)" * data.demo,
            **{f"Source {number}": text for number, text in enumerate(data.mixture(), 1)},
            "Tokens": f"{tokens:,} to train on, {learned:,} of them learned ({learned / tokens:.0%}); "
            f"the longest example has {train.longest:,}",
            "Left out": ", ".join(f"{count:,} {reason}" for reason, count in data.left_out.items()) or "none",
            "Unused columns": quoted(data.unused_columns) or "none",
            "Duplicates": count_rows(self.duplicates),
            "Overlap": f"{count_rows(self.overlap)} held out with a prompt that is also trained on",
            "Prefix sharing": f"saves {self.shared:.0%} of the tokens at {count_rows(self.batch_size)} a step",
        }


def preview_data(
    config: TrainConfig | None = None,
    *,
    model: Any = None,
    tokenizer: Any = None,
    data: Any = None,
    eval_data: Any = None,
    examples: int = 2,
    **options: Any,
) -> DataPreview:
    """Prepare the data as `finetune` would with the same arguments, refuse what it would, and describe it.

    `examples` is the number of rows to spell out. Given only a `tokenizer`, there is no model to check against.
    Whether the run fits this machine's memory is not checked, since it may be meant for another.
    """
    config, given = resolve_args(TrainConfig, config, options, model, tokenizer, data, eval_data)
    check_installed(config.report_to)
    if tokenizer is None or "model" in config.model_fields_set:
        job = plan_job(config, World(default_device()).holding(given.model), given, check_memory=False)
        prepared = replace(job.data, notices=job.data.notices + check_tokens(job, given.model))
    else:
        kind = asked_rows(config, given)
        prepared = prepare(
            config, tokenizer, context_length=None, rows=given.rows, eval_rows=given.eval_rows, kind=kind
        )
    everything = prepared.all_rows
    first = everything.select(range(min(examples, len(everything))))
    return DataPreview(
        data=prepared,
        examples=[_runs(example, prepared.tokenizer) for row in first for example in row],
        titles=_titles(first),
        histogram=_histogram(everything.tokens),
        duplicates=everything.duplicates,
        overlap=prepared.held_out.overlap(prepared.train) if prepared.held_out else 0,
        batch_size=config.batch_size,
        shared=_shared(prepared.train, config),
    )


def side_names(rows: Corpus) -> list[str] | None:
    """For each example of preference rows, which side it is on."""
    if rows.kind == "pairs":
        return ["chosen", "rejected"] * len(rows)
    return ["good" if good else "bad" for good in rows.good] if rows.kind == "labelled" else None


def _titles(rows: Corpus) -> list[str]:
    numbers = [number for number, row in enumerate(rows, 1) for _ in row]
    if sides := side_names(rows):
        return [f"Row {number}, {side}" for number, side in zip(numbers, sides, strict=True)]
    return [f"Example {i + 1}" for i in range(len(numbers))]


def _runs(example: Example, tokenizer: Any) -> list[tuple[str, bool]]:
    pairs = groupby(zip(example.input_ids, example.labels, strict=True), key=lambda pair: pair[1] != IGNORE)
    return [(tokenizer.decode([token for token, _ in run]), learned) for learned, run in pairs]


def _marked(runs: list[tuple[str, bool]]) -> Text:
    text = Text()
    for run, learned in runs:
        run = printable_lines(shortened(run, LONGEST_RUN))
        text.append(f"⟦{run}⟧" if learned else run, "bold green" if learned else "dim")
    return text


def _histogram(lengths: np.ndarray) -> list[tuple[int, int, int]]:
    low = int(lengths.min())
    width = (int(lengths.max()) - low) // BINS + 1
    counts = np.bincount((lengths - low) // width).tolist()
    return [(low + i * width, low + (i + 1) * width - 1, count) for i, count in enumerate(counts)]


def _shared(corpus: Corpus, config: TrainConfig) -> float:
    order = np.random.default_rng(config.seed).permutation(len(corpus)) if config.shuffle else np.arange(len(corpus))
    computed = unshared = 0
    for start in range(0, len(corpus), config.batch_size)[:SAMPLED_STEPS]:
        step = [example for row in corpus.select(order[start : start + config.batch_size]) for example in row]
        computed += tree_size(step)
        unshared += sum(len(example.input_ids) - 1 for example in step)  # a last token is only a label
    return 1 - computed / unshared
