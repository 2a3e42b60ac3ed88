"""An evaluation as text."""

from collections import Counter
from io import StringIO
from pathlib import PurePath
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from lora_ffn.evaluation.metrics import SHARE, Estimate, Interval
from lora_ffn.evaluation.scores import Changes, Scores, perplexity
from lora_ffn.terminal import printable, shortened

WORST_LABELS, CONFUSIONS = 10, 5
LONGEST_QUOTE, LONGEST_NAME = 400, 40
_FORMATS = {"bleu": ".1f", "chrf": ".1f", "perplexity": ".2f"}

Column = dict[str, str]


def evaluation_text(scores: Scores, base: Scores | None, left_out: dict[str, int], worst: int) -> str:
    columns = [("score", _column(scores))]
    if base:
        columns = [("base", _column(base)), ("tuned", _column(scores))]
        columns.append(("change", _change_column(scores, scores.changes_from(base))))
    sides = {"": scores} | ({" of the base": base} if base else {})
    parts = [_table(columns), _notes(sides, left_out), _labels({"accuracy": scores}), _confusions(scores, "")]
    rows = scores.worst(worst)
    return _joined([*parts, *(_row(row, f"Worst {number}") for number, row in enumerate(rows, 1))])


def comparison_text(
    runs: dict[str, Scores],
    changes: dict[str, Changes],
    unlike: dict[str, dict[str, str]],
    left_out: dict[str, int],
    changed: dict[str, int],
) -> str:
    ends = Counter(PurePath(name).name for name in runs)
    titles = {name: printable(end if (end := PurePath(name).name) and ends[end] == 1 else name) for name in runs}
    first, columns, verdicts = titles[next(iter(runs))], [], []
    for name, scores in runs.items():
        columns.append((titles[name], _column(scores)))
        if name in changes:
            columns.append(("change", _change_column(scores, changes[name])))
            if name in changed:
                verdicts.append(f"{titles[name]} changes {changed[name]:,} of {len(scores.predictions):,} replies.")
            verdicts.append(_verdict(titles[name], first, changes[name]))
            for reason in dict.fromkeys(unlike[name].values()):
                verdicts.append(f"{titles[name]} and {first} {reason}.")
    notes = _notes({f" of {titles[name]}": scores for name, scores in runs.items()}, left_out)
    labels = _labels({titles[name]: scores for name, scores in runs.items()})
    mistakes = [_confusions(scores, f" of {titles[name]}") for name, scores in runs.items()]
    return _joined([_table(columns), "\n".join([notes, *verdicts]), labels, *mistakes])


def _joined(parts: list[str]) -> str:
    return "\n\n".join(filter(None, parts))


def _verdict(name: str, first: str, changes: Changes) -> str:
    clear = {metric: change for metric, (change, bounds) in changes.items() if bounds and bounds[0] * bounds[1] > 0}
    if not clear:
        return f"These rows show no difference between {name} and {first}."
    ways = {"higher": [m for m in clear if clear[m] > 0], "lower": [m for m in clear if clear[m] < 0]}
    listed = "; ".join(f"{way} in {', '.join(map(_name, metrics))}" for way, metrics in ways.items() if metrics)
    return f"Against {first}, {name} is measurably {listed}."


def _name(text: str) -> str:
    return printable(shortened(text, LONGEST_NAME))


def _form(name: str, tally: Estimate) -> str:
    return ".1%" if tally.limits == SHARE and name.partition("/")[0] != "reward" else _FORMATS.get(name, ".3f")


def _cell(form: str, value: float, interval: Interval | None) -> str:
    return f"{value:{form}}" + (f"\n{interval[0]:{form}} to {interval[1]:{form}}" if interval else "")


def _column(scores: Scores) -> Column:
    cells = {}
    for name, tally in scores.tallies.items():
        bounds = tally.interval()
        cells[name] = _cell(_form(name, tally), tally.value, bounds)
        if name == "loss":
            bounds = (perplexity(bounds[0]), perplexity(bounds[1])) if bounds else None
            cells["perplexity"] = _cell(_FORMATS["perplexity"], perplexity(tally.value), bounds)
    return cells


def _change_column(scores: Scores, changes: Changes) -> Column:
    return {name: _cell("+" + _form(name, scores.tallies[name]), *change) for name, change in changes.items()}


def _table(columns: list[tuple[str, Column]], corner: str = "") -> str:
    """As wide as it needs to be: a figure that is cut or folded to fit would mislead."""
    table = Table(corner, box=box.SIMPLE_HEAD)
    for title, _ in columns:
        table.add_column(Text(title), justify="right")
    for name in dict.fromkeys(name for _, column in columns for name in column):
        table.add_row(Text(_name(name)), *(Text(column.get(name, "")) for _, column in columns))
    page = StringIO()
    Console(file=page, width=10_000, color_system=None, force_jupyter=False).print(table)
    return "\n".join(line.rstrip() for line in page.getvalue().splitlines() if line.strip())


def _notes(sides: dict[str, Scores], left_out: dict[str, int]) -> str:
    """What the figures rest on. The keys of `sides` say whose replies they are."""
    scores = next(iter(sides.values()))
    prompts = f", {len(scores.predictions):,} distinct prompts" if scores.predictions else ""
    notes = [f"{scores.rows:,} rows{prompts}. Ranges are 95% confidence intervals."]
    if {"loss", "chosen_logprob"} <= set(scores.tallies):
        notes.append("The loss is that of the preferred replies' tokens.")
    notes += [f"Left out: {count:,} rows ({printable(reason)})." for reason, count in left_out.items()]
    for whose, side in sides.items():
        if cut := sum(prediction.cut_off for prediction in side.predictions):
            advice = "--max-new-tokens allows longer ones, within the model's context."
            notes.append(f"{cut:,} replies{whose} were cut off. {advice}")
    return "\n".join(notes)


def _labels(models: dict[str, Scores]) -> str:
    """Those on which any of the models does worst."""
    labels = sorted((item for own in models.values() for item in own.labels.items()), key=lambda x: x[1].accuracy)
    sizes = {name: f"{label.rows:,}" for name, label in labels}
    shown = list(sizes)[: WORST_LABELS if len(sizes) > 2 * WORST_LABELS else None]
    if not shown:
        return ""
    columns = [("rows", {name: sizes[name] for name in shown})]
    for title, own in models.items():
        columns.append((title, {name: f"{own.labels[name].accuracy:.1%}" for name in shown if name in own.labels}))
    rest = f"\nThese are the worst {len(shown)} of {len(sizes):,} labels. --json lists all." * (len(shown) < len(sizes))
    return _table(columns, "label") + rest


def _confusions(scores: Scores, whose: str) -> str:
    lines = [
        f"{own.rows:>6,}  {_name(own.expected)} → {_name(own.predicted)}" for own in scores.confusions[:CONFUSIONS]
    ]
    return "\n".join([f"Commonest confusions{whose} (expected → reply)", *lines]) if lines else ""


def _row(row: dict[str, Any], title: str) -> str:
    numbers = {name: value for name, value in row.items() if isinstance(value, float)}
    figures = [
        f"{_name(name)} {value:.3g}" for name, value in numbers.items() if not name.startswith(("field/", "json_"))
    ]
    wrong = [
        _name(name.removeprefix("field/")) for name, value in numbers.items() if name.startswith("field/") and not value
    ]
    fault = "not valid JSON" if numbers.get("json_valid") == 0 else f"wrong: {', '.join(wrong)}" if wrong else ""
    texts = {"Prompt": row["prompt"], "Expected": next(iter(row["references"]), ""), "Reply": row.get("prediction")}
    lines = [f"{title:<11}{'; '.join(filter(None, [', '.join(figures), fault]))}"]
    for label, text in texts.items():
        if text or (label == "Reply" and text is not None):
            lines.append(f"{label:<11}{printable(shortened(text, LONGEST_QUOTE))}")
    return "\n".join(lines)
