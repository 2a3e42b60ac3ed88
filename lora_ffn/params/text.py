"""A parameter report as a table, Markdown, CSV or JSON."""

import csv
import io
import json
from collections.abc import Callable
from dataclasses import asdict
from typing import Literal

from lora_ffn.params.report import ParameterReport, StrategyCost
from lora_ffn.terminal import byte_size

Format = Literal["table", "markdown", "csv", "json"]
Table = list[list[str]]  # the first row is the header
ADVICE = (  # what docs/study.md supports
    "Start with gate_up. In short runs on models of up to 360M, no strategy measurably beat its loss.\n"
    "Larger models and long runs may differ: `lora-ffn compare` measures yours."
)


def render(report: ParameterReport, format: Format = "table") -> str:
    if format == "json":
        strategies = {name: asdict(row) for name, row in report.strategies.items()}
        return json.dumps(asdict(report) | {"strategies": strategies}, indent=2, ensure_ascii=False)
    if format == "csv":
        return _csv(report)
    draw = _markdown if format == "markdown" else _aligned
    return "\n\n".join(part if isinstance(part, str) else draw(part) for part in _parts(report, format == "markdown"))


def _parts(report: ParameterReport, markdown: bool) -> list[str | Table]:
    ffn = report.ffn
    name = f"`{report.model}`" if markdown and report.model else report.model or "Bare dimensions"
    facts = [f"L = {report.layers}", f"d_model = {ffn.d_model}", f"d_ff = {ffn.d_ff}"]
    facts += [f"{report.total_parameters:,} parameters"] if report.total_parameters else []
    facts += [f"activation {report.activation}"] if report.activation else []
    parts: list[str | Table] = [f"{name}: {', '.join(facts)}."]

    for strategy in report.strategies:
        rows = [row for row in report.rows if row.strategy == strategy]
        lines = [rows[0].formula]
        lines += [f"r = {row.rank}: {row.formula_with_numbers} = {row.trainable:,}" for row in rows]
        parts.append(
            f"{strategy}: {', '.join(rows[0].matrices)}\n"
            + "\n".join(f"- `{line}`" if markdown else f"  {line}" for line in lines)
        )
    parts += [f"{strategy}: not counted. {reason}" for strategy, reason in report.unavailable.items()]

    masked = any(row.stored != row.trainable for row in report.rows)
    counts: dict[str, Callable[[StrategyCost], str]] = {
        "Per layer": lambda row: f"{row.per_layer:,}",
        "Trainable": lambda row: f"{row.trainable:,}",
        "Stored": lambda row: f"{row.stored:,}" if masked else "",
        "Share": lambda row: f"{row.share:.3%}" if row.share else "",
        "File": lambda row: byte_size(row.file_bytes),
        "Optimizer": lambda row: byte_size(row.optimizer_bytes),
    }
    planning: dict[str, Callable[[StrategyCost], str]] = {
        "Budget": lambda row: f"{row.budget:,}",
        "Rank for budget": lambda row: str(row.rank_for_budget),
        "Peak": lambda row: byte_size(row.peak_bytes) if row.peak_bytes else "",
        "Checkpointed": lambda row: byte_size(row.peak_bytes_checkpointed) if row.peak_bytes_checkpointed else "",
    }
    parts += [_table(report, counts), _table(report, planning)]
    if report.memory_setting:
        parts.append(f"Peak training memory is estimated for {report.memory_setting}.")

    share = f", {ffn.share:.1%} of the model" if ffn.share else ""
    designs = [
        ["One FFN", "Width", "Formula", "Weights"],
        ["classic", str(ffn.d_ff), "2 · d_model · d_ff", f"{ffn.classic:,}"],
        ["gated", str(ffn.d_ff), "3 · d_model · d_ff", f"{ffn.gated:,}"],
        ["gated, ⅔ width", str(ffn.two_thirds_width), "3 · d_model · ⅔ d_ff", f"{ffn.gated_two_thirds:,}"],
    ]
    parts += [f"The FFNs hold {ffn.parameters:,} weights{share}.", designs]
    return [*parts, ADVICE] if "gate_up" in report.strategies else parts


def _table(report: ParameterReport, columns: dict[str, Callable[[StrategyCost], str]]) -> Table:
    """A row for each strategy and rank, without the columns that are empty."""
    columns = {title: cell for title, cell in columns.items() if cell(report.rows[0])}
    rows = [[row.strategy, str(row.rank), *(cell(row) for cell in columns.values())] for row in report.rows]
    return [["Strategy", "Rank", *columns], *rows]


def _aligned(table: Table) -> str:
    """Not a rich table, whose import would slow the answer for bare dimensions."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    rows = [table[0], ["─" * width for width in widths], *table[1:]]
    return "\n".join("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows)


def _markdown(table: Table) -> str:
    rows = [table[0], ["---", *["---:"] * (len(table[0]) - 1)], *table[1:]]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _csv(report: ParameterReport) -> str:
    rows = [asdict(row) | {"matrices": ", ".join(row.matrices)} for row in report.rows]
    text = io.StringIO()
    writer = csv.DictWriter(text, rows[0], lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().rstrip("\n")
