"""The figures of preference rows: each side's log-probability, and the rewards that training measured."""

import logging
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import batched, islice
from typing import Any

from peft import get_peft_model_state_dict, set_peft_model_state_dict

from lora_ffn.adapters.names import renamed
from lora_ffn.adapters.saved import adapter_fingerprint
from lora_ffn.data.corpus import Corpus
from lora_ffn.engine.base import Engine
from lora_ffn.errors import LoraFfnError
from lora_ffn.evaluation.metrics import ANY, SHARE, Estimate, estimate
from lora_ffn.generation.decode import Progress
from lora_ffn.objectives.kto import labelled_figures
from lora_ffn.objectives.pairs import Side, pair_figures
from lora_ffn.objectives.reference import Reference
from lora_ffn.objectives.table import OBJECTIVES
from lora_ffn.runs.integrity import read_adapter_files
from lora_ffn.runs.record import RunRecord

ROWS_AT_ONCE = 256
REWARDS, LOGPROBS = ("reward_accuracy", "reward_margin"), ("chosen_logprob", "rejected_logprob")


@dataclass(frozen=True)
class Rewards:
    """How a reply's reward follows from its log-probability."""

    beta: float
    reference: Callable[[Engine], Reference] | None
    """None: the reward is β times the mean log-probability of the reply's tokens."""

    @classmethod
    def of(cls, settings: dict[str, Any], reference: Callable[[Engine], Reference]) -> "Rewards":
        """A run that was not trained on preferences gets DPO's."""
        entry = OBJECTIVES.get(settings.get("objective", "sft"))
        if not entry or entry.rows not in ("pairs", "labelled"):
            return cls(OBJECTIVES["dpo"].defaults["beta"], reference)
        return cls(settings["beta"], reference if entry.has_reference else None)


def run_rewards(record: RunRecord | None, moved: str | None, *, needed: bool) -> Rewards | None:
    """An adapter's rewards, unless the adapter that it started from is lost. `moved` is where that is now."""
    if not (record and record.reference):
        if moved:
            raise LoraFfnError("--reference is for a run that was measured against its --init-adapter. Leave it out.")
        return Rewards.of(record.settings if record else {}, Reference)
    folder = moved or record.reference["path"]
    try:
        if adapter_fingerprint(folder) != record.reference["fingerprint"]:
            raise LoraFfnError(f"{folder} holds other weights.")
    except LoraFfnError as error:
        problem = f"Rewards need the adapter that the run started from: pass its folder as --reference. {error}"
        if needed or moved:
            raise LoraFfnError(problem) from None
        logging.getLogger(__name__).warning(problem)
        return None
    return Rewards.of(record.settings, partial(_saved_reference, folder))


def _saved_reference(folder: str, engine: Engine) -> Reference:
    model, name = engine.model, engine.model.active_adapter
    own = get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)
    own = {key: weight.clone() for key, weight in own.items()}
    try:
        set_peft_model_state_dict(model, renamed(read_adapter_files(folder)[1], model), name)
        parts = ".lora_", ".trainable_tokens_delta."
        return Reference(engine, [p for key, p in model.named_parameters() if any(part in key for part in parts)])
    finally:
        set_peft_model_state_dict(model, own, name)


def score_preferences(
    engine: Engine, corpus: Corpus, units: list[int], rewards: Rewards | None, progress: Progress
) -> dict[str, Estimate]:
    """The `LOGPROBS`, the "loss" of the preferred replies' tokens, and with `rewards` the `REWARDS`."""
    reference = rewards.reference(engine) if rewards and rewards.reference else None
    beta, labels = rewards.beta if rewards else 0, corpus.good
    counts: dict[str, dict[int, tuple[float, int]]] = defaultdict(dict)
    for rows in batched(range(len(corpus)), ROWS_AT_ONCE):
        progress(f"preferences of {rows[0]:,} of {len(corpus):,} rows")
        examples = [example for row in rows for example in corpus[row]]
        sums = [logprobs.sum().cpu() for logprobs in engine.logprobs(examples)]
        before = [float(own.sum()) for own in reference.logprobs(examples)] if reference else [None] * len(sums)
        sides = map(Side, sums, (example.label_count for example in examples), before)
        for row in rows:
            first, *second = islice(sides, 2 if corpus.kind == "pairs" else 1)
            figures = pair_figures(first, second[0], beta) if second else labelled_figures(first, labels[row], beta)
            for name, value in figures.items():
                counts[name][row] = float(value), 1
            if labels[row]:
                counts["loss"][row] = -float(first.logprob), first.length

    def tally(name: str) -> Estimate:
        limits = SHARE if name == "reward_accuracy" else (0, ANY[1]) if name == "loss" else ANY
        return estimate(list(counts[name].values()), [units[row] for row in counts[name]], limits=limits)

    tallies = {name: tally(name) for name in ("loss", *REWARDS, *LOGPROBS) if name in counts}
    # Without a reference, one reply alone has nothing for its reward to be above or below.
    if not (rewards and (reference or corpus.kind == "pairs")):
        return {name: value for name, value in tallies.items() if name not in REWARDS}
    if corpus.kind == "labelled" and {"chosen_reward", "rejected_reward"} <= counts.keys():
        tallies["reward_margin"] = _difference_of_means(counts["chosen_reward"], counts["rejected_reward"], units)
    return tallies


def _difference_of_means(
    first: dict[int, tuple[float, int]], second: dict[int, tuple[float, int]], units: list[int]
) -> Estimate:
    both = [(*first.get(row, (0, 0)), *second.get(row, (0, 0))) for row in range(len(units))]
    return estimate(both, units, lambda sums: sums[0] / max(1, sums[1]) - sums[2] / max(1, sums[3]))
