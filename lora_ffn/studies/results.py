"""What a study hands back."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from lora_ffn.studies.standings import Standings
from lora_ffn.studies.trials import Study, Trial, read_trial, trial_folder
from lora_ffn.studies.variants import Variant, repeat_command, train_options
from lora_ffn.studies.verdict import Verdict, judge
from lora_ffn.training.loop import Diverged


@dataclass(frozen=True)
class VariantResult:
    name: str
    strategy: str
    rank: int
    alpha: float
    trainable: int
    formula: str
    formula_with_numbers: str
    lr: float | None
    """The rate that won. None if all diverged."""
    scores: dict[str, float]
    """Means over the seeds. Empty if a seed diverged, which takes the variant out of the comparison."""
    folder: Path | None
    """The first seed's run, not the luckiest seed's."""
    options: dict[str, Any] = field(repr=False)
    """With these, `finetune` repeats that run."""
    command: str | None = field(repr=False)
    """The same for the shell. None if the rows or the model exist only in memory."""
    trials: list[Trial] = field(repr=False)
    """Every trial, the losing rates' included."""
    scored: list[Trial] = field(repr=False)
    """The finished trials at the winning rate, by seed."""
    drift: float | None = None
    """The mean over those that record one."""

    @property
    def train_seconds(self) -> float:
        """The mean of the scored trials."""
        return float(np.mean([trial.train_seconds for trial in self.scored]))


@dataclass(frozen=True)
class StudyResult:
    output: Path
    verdict: Verdict
    variants: list[VariantResult]
    model: str
    demo: bool
    metric: str
    """The one that decides."""
    confidence: float
    seeds: list[int]
    """All that ran. A variant that was in no close call has only the first of them."""
    train_rows: int
    choose_rows: int
    score_rows: int
    seconds: dict[str, float]
    """Summed over all trials: `training` steps, `choosing` rates and final `scoring`."""

    @property
    def recommendation(self) -> str:
        return self.verdict.sentence

    @property
    def recommended(self) -> VariantResult:
        """The verdict's variant. If `verdict.kind` is "too_thin", it is only the one that happened to score best."""
        return next(variant for variant in self.variants if variant.name == self.verdict.variant)

    @property
    def trials(self) -> list[Trial]:
        return [trial for variant in self.variants for trial in variant.trials]


def standings_of(study: Study, results: list[VariantResult]) -> Standings:
    metric = _deciding(study, results)
    scores = {v.name: np.array([trial.row_scores[metric] for trial in v.scored]) for v in results if v.scores}
    if not scores:
        raise Diverged("Every variant diverged. Pass a lower rate in --lrs, with --resume.")
    return Standings.of(scores, {result.name: result.trainable for result in results}, metric, study.config)


def _deciding(study: Study, results: list[VariantResult]) -> str:
    """The first metric. Of a function that returns several figures, the first of those."""
    metric = next(iter(study.metrics))
    return next((name for v in results for name in v.scores if name.partition("/")[0] == metric), metric)


def collect(study: Study, first: Variant, results: list[VariantResult], standings: Standings) -> StudyResult:
    trials, metric = [trial for result in results for trial in result.trials], _deciding(study, results)
    return StudyResult(
        output=study.folder,
        verdict=judge(standings, metric),
        variants=results,
        model=first.job.config.model or "a loaded model",
        demo=first.job.data.demo,
        metric=metric,
        confidence=study.config.confidence,
        seeds=study.config.all_seeds[: standings.differences.seeds.max()],
        train_rows=len(first.job.data.train),
        choose_rows=len(first.validation),
        score_rows=len(first.test),
        seconds={
            "training": sum(trial.train_seconds for trial in trials),
            "choosing": sum(trial.choose_seconds for trial in trials),
            "scoring": sum(trial.score_seconds for trial in trials),
        },
    )


def caveats(result: StudyResult) -> list[str]:
    """What a reader should know before trusting the verdict."""
    notes = ["The study ran on the built-in demo task, which is generated."] if result.demo else []
    if len(result.seeds) == 1:
        notes.append("With one seed, the intervals cover the choice of rows only.")
    if diverged := [variant.name for variant in result.variants if not variant.scores]:
        notes.append(f"Left out of the comparison because trials diverged: {', '.join(diverged)}. Try a lower rate.")
    tried = {variant.name: {trial.lr for trial in variant.trials} for variant in result.variants}
    for edge, end, further in (("highest", max, "higher"), ("lowest", min, "lower")):
        if names := [v.name for v in result.variants if len(tried[v.name]) > 1 and v.lr == end(tried[v.name])]:
            notes.append(f"The {edge} lr won for {', '.join(names)}, so a {further} one may do better.")
    return notes + _unsteady(result)


def _unsteady(result: StudyResult) -> list[str]:
    """A rate that won on the first seed may be close enough to divergence to ruin another."""
    losses = {v.name: [trial.scores["loss"] for trial in v.scored] for v in result.variants if "loss" in v.scores}
    return [
        f"The loss of {name} runs from {min(own):.3g} to {max(own):.3g} over the seeds, which widens every interval. "
        "Its lr may be too high: --resume with a lower one in --lrs, or without it."
        for name, own in losses.items()
        if _is_unsteady(own, [other for key, other in losses.items() if key != name])
    ]


def _is_unsteady(own: list[float], others: list[list[float]]) -> bool:
    spread = np.ptp(own)
    return bool(others and spread > min(own) / 4 and spread > 4 * max(map(np.ptp, others)))


def variant_result(study: Study, variant: Variant, lr: float | None, count: int, in_memory: bool) -> VariantResult:
    """From the variant's trials on `count` seeds."""
    seeds, plan = study.config.all_seeds[:count], variant.job.plan
    ran = [(tried, study.first_seed) for tried in variant.lrs] + [(lr, seed) for seed in seeds if lr]
    trials = {key: read_trial(study.folder, variant.name, *key) for key in ran}
    scored = [trials[lr, seed] for seed in seeds if lr and trials[lr, seed].status == "finished"]
    metrics = (
        [name for name in scored[0].scores if all(name in t.scores for t in scored)]
        if len(scored) == len(seeds)
        else []
    )
    drifts = [trial.drift for trial in scored if trial.drift is not None]
    options = train_options(variant.trial(lr, study.first_seed).config) if lr else {}
    folder = trial_folder(study.folder, variant.name, lr, study.first_seed) if lr else None
    return VariantResult(
        name=variant.name,
        strategy=variant.job.config.strategy,
        rank=plan.rank,
        alpha=plan.alpha,
        trainable=plan.trainable,
        formula=plan.formula,
        formula_with_numbers=plan.formula_with_numbers,
        lr=lr,
        scores={name: float(np.mean([trial.scores[name] for trial in scored])) for name in metrics},
        folder=folder,
        options=options,
        command=repeat_command(options, folder) if folder and not in_memory else None,
        trials=list(trials.values()),
        scored=scored,
        drift=float(np.mean(drifts)) if drifts else None,
    )
