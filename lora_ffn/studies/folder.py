"""The study folder: which one, who may write to it, and what must stay the same when a study is resumed."""

from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from lora_ffn.config.base import flag
from lora_ffn.config.study import StudyConfig
from lora_ffn.config.train import RunOptions
from lora_ffn.errors import LoraFfnError
from lora_ffn.model.identity import has_changed
from lora_ffn.outputs.folders import RUNS, FolderKind, claimed_output
from lora_ffn.outputs.inputs import check_inputs_survive
from lora_ffn.runs.cards import CARD, has_unedited_card
from lora_ffn.runs.record import RECORD, RunRecord, is_run, read_run
from lora_ffn.storage import atomic_write, parse_json, reading, remove, write_json
from lora_ffn.studies.trials import TRIAL, TRIALS
from lora_ffn.studies.variants import Variant, fingerprint_of_test_rows
from lora_ffn.training.resume import FILES, MAY_CHANGE, by_flag, differences

FORMAT_VERSION = 2
STUDY = "study.json"
CSV, JSON, REPORT, PICTURE = "results.csv", "results.json", "report.html", "study.png"
_PRODUCTS = (CSV, JSON, REPORT, PICTURE, TRIALS)


@dataclass(frozen=True)
class StudyRecord:
    first_seed: int
    """It draws the held-out rows and runs the rate search, whichever seeds are added later."""
    variants: dict[str, dict[str, Any]]
    """For each variant ever run here, all that its scores depend on."""
    settings: dict[str, Any] = field(default_factory=dict)
    """The options of the latest command. The oldest studies list none."""
    format_version: int = FORMAT_VERSION

    @property
    def template_dates(self) -> dict[str, str | None]:
        return {name: facts.get(flag("template_date")) for name, facts in self.variants.items()}

    @property
    def data_fingerprints(self) -> list[str]:
        return [facts["the data's fingerprint"] for facts in self.variants.values()]

    @property
    def validates(self) -> bool:
        return any(facts["the number of choosing rows"] for facts in self.variants.values())


def claimed_study(config: StudyConfig) -> AbstractContextManager[Path]:
    def latest() -> Path | None:
        records = sorted(RUNS.glob(f"study-*/{STUDY}"), key=lambda path: path.stat().st_mtime)
        return records[-1].parent if records else None

    kind = FolderKind("study", lambda folder: (folder / STUDY).exists(), (*_PRODUCTS, RECORD, "config.json"))
    return claimed_output(config, kind, "study", latest)


def describe(
    config: StudyConfig, variants: list[Variant], metrics: list[str], first_seed: int, earlier: StudyRecord | None
) -> StudyRecord:
    """The record of the study as it now stands. Refuses scores that cannot be compared with each other."""
    described = {}
    for variant in variants:
        options = variant.job.config.model_dump(mode="json", exclude={*MAY_CHANGE, *FILES, "lr"})
        options |= {"metrics": metrics, "extract": config.extract}
        options["max_new_tokens"] = options["max_new_tokens"] or config.max_new_tokens
        described[variant.name] = by_flag(options) | {
            "the reference's fingerprint": _reference(variant)[1],
            "the data's fingerprint": variant.job.data.fingerprint,
            "the number of choosing rows": len(variant.validation),
            "the number of scoring rows": len(variant.test),
        }
    _check_paired(variants, metrics[0])
    for name, then in earlier.variants.items() if earlier else ():
        if changes := differences(then, described.get(name, then)):
            raise LoraFfnError(
                f'Cannot resume the study: for "{name}", {"; ".join(changes)}. A study may gain strategies, ranks, '
                "variants, lrs and seeds. For any other change, start a new one in another --output."
            )
    record = earlier or StudyRecord(first_seed, {})
    settings = config.model_dump(mode="json", exclude=set(RunOptions.model_fields))
    return replace(record, variants=record.variants | described, settings=settings)


def begin_study(folder: Path, config: StudyConfig, variants: list[Variant], record: StudyRecord) -> None:
    """Write the record, and with --overwrite clear the earlier study away."""
    # Without --overwrite a finished trial stays as it is, so a new variant may start from it.
    replaced = [folder / name for name in (STUDY, *_PRODUCTS) if config.overwrite or name != TRIALS]
    for options in (config, *(variant.job.config for variant in variants)):
        check_inputs_survive(replaced, "--output", options)
    if config.overwrite:
        _clear(folder)
    with atomic_write(folder) as stage:
        write_json(stage / STUDY, asdict(record))


def check_same_base(folder: Path, record: RunRecord) -> None:
    """Other weights under the same name would make the new trials incomparable with the stored ones."""

    def loaded_as(run: RunRecord) -> list[Any]:
        return [run.settings[name] for name in ("model", "revision", "dtype", "quantize")]

    for run in map(read_run, filter(is_run, (folder / TRIALS).glob("*"))):
        if loaded_as(run) == loaded_as(record) and has_changed(run.base, record.base):
            raise LoraFfnError(
                f"Cannot resume {folder}: the base model's weights have changed. Start a new study in another --output."
            )


def _check_paired(variants: list[Variant], metric: str) -> None:
    first = variants[0]
    for variant in variants:
        if metric == "reward_accuracy" and _reference(variant) != _reference(first):
            raise LoraFfnError(
                f'The variants "{first.name}" and "{variant.name}" measure rewards against different references. '
                "Put another of --metrics first, such as exact_match."
            )
        if variant.job.data is first.job.data:
            continue
        if fingerprint_of_test_rows(variant, by_tokens=False) != fingerprint_of_test_rows(first, by_tokens=False):
            problem = "would be scored on different rows. Give the study --eval-data that both can read"
        elif metric == "loss" and fingerprint_of_test_rows(variant, True) != fingerprint_of_test_rows(first, True):
            problem = "learn different tokens, so their losses cannot be compared. Put another of --metrics first"
        else:
            continue
        raise LoraFfnError(f'The variants "{first.name}" and "{variant.name}" {problem}.')


def _reference(variant: Variant) -> tuple[bool, str | None]:
    return variant.job.objective.has_reference, (variant.job.reference or {}).get("fingerprint")


def _clear(folder: Path) -> None:
    """Remove a study's results and trials, but for the cards that the user has edited."""
    edited = {card.parent for card in folder.glob(f"{TRIALS}/*/{CARD}") if not has_unedited_card(card.parent)}
    for path in [*(folder / name for name in _PRODUCTS if name != TRIALS), *folder.glob(f"{TRIALS}/*")]:
        if path not in edited:
            remove(path)
            continue
        remove(path / TRIAL)  # first, because it says that the rest is there
        for entry in set(path.iterdir()) - {path / CARD}:
            remove(entry)


def read_study(folder: Path) -> StudyRecord | None:
    if not (folder / STUDY).exists():
        return None
    with reading(folder / STUDY, "Restore it, or pass --overwrite."):
        stored = parse_json(folder / STUDY, "format_version")
        if (version := stored["format_version"]) == FORMAT_VERSION:
            return TypeAdapter(StudyRecord).validate_python(stored)
    raise LoraFfnError(
        f"{folder} has study format {version}, and this lora_ffn reads format {FORMAT_VERSION}. "
        "Resume it with the lora_ffn that wrote it, or start a new study."
    )
