"""A study's results as rows: one a trial for results.csv, one a variant for people."""

from typing import Any

from lora_ffn.engine.memory import BYTES_PER_PARAMETER
from lora_ffn.studies.results import StudyResult, VariantResult
from lora_ffn.studies.trials import trial_folder
from lora_ffn.studies.verdict import Difference
from lora_ffn.terminal import byte_size


def trial_rows(result: StudyResult) -> list[dict[str, Any]]:
    rows = [
        {
            "variant": variant.name,
            "strategy": variant.strategy,
            "rank": variant.rank,
            "alpha": variant.alpha,
            "lr": trial.lr,
            "seed": trial.seed,
            "status": trial.status,
            "chosen": trial.lr == variant.lr,
            "steps": len(trial.log),
            "trainable": variant.trainable,
            "formula": variant.formula,
            "choosing_loss": trial.choosing_loss.get(max(trial.choosing_loss, default=0)),
            "train_seconds": trial.train_seconds,
            "choose_seconds": trial.choose_seconds,
            "score_seconds": trial.score_seconds,
            "peak_memory": trial.peak_memory,
            "drift": trial.drift,
            "folder": trial_folder(result.output, variant.name, trial.lr, trial.seed)
            .relative_to(result.output)
            .as_posix(),
        }
        for variant in result.variants
        for trial in variant.trials
    ]
    # A user's metric may be called "rank" too.
    columns = {name: f"{name}_score" if name in rows[0] else name for name in result.recommended.scores}
    return [
        row | {column: trial.scores.get(name) for name, column in columns.items()}
        for row, trial in zip(rows, result.trials, strict=True)
    ]


def against_best(result: StudyResult) -> dict[str, Difference]:
    """Each other variant's score less the best one's."""
    differences = result.verdict.differences
    return {
        d.second: Difference(d.second, d.first, -d.mean, -d.high, -d.low)
        for d in differences
        if d.first == differences[0].first
    }


def interval(difference: Difference) -> str:
    return f"{difference.mean:+.3g} ({difference.low:+.3g} to {difference.high:+.3g})"


def variant_rows(result: StudyResult) -> list[dict[str, str]]:
    """Formatted cells, by column heading."""
    gaps = against_best(result)

    def gap(variant: VariantResult) -> str:
        return interval(gaps[variant.name]) if variant.name in gaps else "best" if variant.scores else "diverged"

    return [
        {
            "Variant": variant.name,
            **{
                name: f"{variant.scores[name]:.4g}" if name in variant.scores else ""
                for name in result.recommended.scores
            },
            f"Against the best ({100 * result.confidence:g}%)": gap(variant),
            "Trainable": f"{variant.trainable:,}",
            "Time": f"{variant.train_seconds:,.1f} s" if variant.scored else "",
            "Drift": "" if variant.drift is None else f"{variant.drift:.2g}",
            "Seeds": str(len(variant.scored)),
            "lr": f"{variant.lr:g}" if variant.lr else "",
            "Adapter memory": byte_size(variant.trainable * BYTES_PER_PARAMETER),
            "Peak memory": byte_size(max(t.peak_memory or 0 for t in variant.scored)) if variant.scored else "",
            "Formula": variant.formula,
        }
        for variant in result.variants
    ]
