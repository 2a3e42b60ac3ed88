"""A study's files: results.csv, results.json, study.png and a report.html that needs nothing else."""

import base64
from dataclasses import asdict
from importlib.resources import files
from typing import Any

import yaml
from jinja2 import Environment, StrictUndefined
from pydantic_core import to_json
from rich import box
from rich.table import Column, Table
from rich.text import Text

from lora_ffn.outputs.spreadsheet import write_csv
from lora_ffn.storage import atomic_write
from lora_ffn.studies.folder import CSV, JSON, PICTURE, REPORT
from lora_ffn.studies.plots import MARKERS, PANELS, draw_study, drawn
from lora_ffn.studies.results import StudyResult, caveats
from lora_ffn.studies.table import interval, trial_rows, variant_rows
from lora_ffn.studies.variants import REPEAT, needs_config_file
from lora_ffn.training.display import Display


def write_study(result: StudyResult) -> None:
    for variant in result.variants:
        if variant.folder and variant.command and needs_config_file(variant.options):
            with atomic_write(variant.folder) as stage:
                (stage / REPEAT).write_text(yaml.safe_dump(variant.options), encoding="utf-8")
    with atomic_write(result.output) as stage:
        write_csv(stage / CSV, trial_rows(result))
        (stage / JSON).write_text(study_json(result) + "\n", encoding="utf-8")
        panels = draw_study(result, stage / PICTURE)
        (stage / REPORT).write_text(_page(result, panels), encoding="utf-8")


def show_study(result: StudyResult, display: Display) -> None:
    rows, best = variant_rows(result), result.recommended
    headings = [heading for heading in rows[0] if heading not in ("Formula", "lr") and "memory" not in heading]
    columns = (Column(Text(heading), overflow="fold") for heading in headings)
    table = Table(*columns, box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(row[heading]) for heading in headings))
    display.console.print(table)
    display.show(
        {
            "Verdict": result.recommendation,
            "Best yet" if result.verdict.kind == "too_thin" else "Adapter": str(best.folder),
        }
        | ({"Repeat": best.command} if best.command else {})
        | {"Report": str(result.output / REPORT)}
    )


def study_json(result: StudyResult) -> str:
    summary: dict[str, Any] = vars(result) | {
        "verdict": asdict(result.verdict),
        "variants": [{k: v for k, v in vars(one).items() if k not in ("trials", "scored")} for one in result.variants],
        "trials": trial_rows(result),
        "caveats": caveats(result),
    }
    return to_json(summary, indent=2, inf_nan_mode="null").decode()


def _page(result: StudyResult, panels: list[bytes]) -> str:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    template = environment.from_string(files(__package__).joinpath("report.html.jinja").read_text(encoding="utf-8"))
    answers = {v.name: t.answers for v in result.variants for t in v.trials if t.answers and t.lr == v.lr}
    return template.render(
        study=result,
        caveats=caveats(result),
        panels={title: base64.b64encode(panel).decode() for title, panel in zip(PANELS, panels, strict=True)},
        legend=[(variant.name, style["color"], MARKERS[style["marker"]]) for variant, style in drawn(result)],
        variants=variant_rows(result),
        differences=[(d, interval(d)) for d in result.verdict.differences],
        answering=list(answers),
        samples=list(zip(*answers.values(), strict=False)),
        trials=trial_rows(result),
    )
