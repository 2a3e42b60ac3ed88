"""An evaluation as a table."""

from rich import box
from rich.table import Table
from rich.text import Text

from lora_ffn.evaluation.evaluate import Evaluation
from lora_ffn.evaluation.metrics import Interval
from lora_ffn.evaluation.score import Scores, perplexity

_FORMATS = {"exact_match": ".1%", "reward_accuracy": ".1%", "bleu": ".1f", "chrf": ".1f", "perplexity": ".2f"}


def _cell(name: str, value: float, interval: Interval | None, sign: str = "") -> Text:
    form = sign + _FORMATS.get(name, ".3f")
    bounds = f"\n{interval[0]:{form}} to {interval[1]:{form}}" if interval else ""
    return Text.assemble((f"{value:{form}}", "bold"), (bounds, "dim"))


def _column(scores: Scores) -> dict[str, Text]:
    cells = {}
    for name, estimate in scores.tallies.items():
        bounds = estimate.interval()
        cells[name] = _cell(name, estimate.value, bounds)
        if name == "loss":
            bounds = (perplexity(bounds[0]), perplexity(bounds[1])) if bounds else None
            cells["perplexity"] = _cell("perplexity", perplexity(estimate.value), bounds)
    return cells


def scores_table(result: Evaluation) -> Table:
    scores, base = result.scores, result.base
    columns = {"score": _column(scores)}
    if base:
        changes = {name: _cell(name, *change, "+") for name, change in result.changes().items()}
        columns = {"base": _column(base), "tuned": _column(scores), "change": changes}
    table = Table("", box=box.SIMPLE_HEAD)
    for title in columns:
        table.add_column(title, justify="right")
    for name in scores.totals:
        table.add_row(Text(name), *(column.get(name, "") for column in columns.values()))
    return table


def scores_notes(result: Evaluation) -> list[str]:
    """What the figures rest on."""
    scores = result.scores
    prompts = f", {len(scores.predictions):,} distinct prompts" if scores.predictions else ""
    notes = [f"{scores.rows:,} rows{prompts}. Ranges are 95% confidence intervals."]
    notes += ["The loss is that of the preferred replies' tokens."] * (
        {"loss", "chosen_logprob"} <= set(scores.tallies)
    )
    notes += [f"Left out: {count:,} rows ({reason})." for reason, count in result.left_out.items()]
    for whose, side in (("", scores), (" of the base", result.base)):
        if side and (cut := sum(prediction.cut_off for prediction in side.predictions)):
            advice = "--max-new-tokens allows longer ones, within the model's context."
            notes.append(f"{cut:,} replies{whose} were cut off. {advice}")
    return notes
