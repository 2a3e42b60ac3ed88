import csv
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from lora_ffn.cli import main
from lora_ffn.config.study import StudyConfig
from lora_ffn.distributed.world import World
from lora_ffn.errors import LoraFfnError
from lora_ffn.loading.arguments import Given
from lora_ffn.runs import read_run
from lora_ffn.studies import report, runner
from lora_ffn.studies.compare import compare
from lora_ffn.studies.results import caveats
from lora_ffn.studies.trials import trial_folder
from lora_ffn.studies.variants import plan_variants, train_command
from lora_ffn.training import job
from lora_ffn.training.drift import drift
from lora_ffn.training.loop import Diverged, Trainer
from tests.tiny import CHATML, tiny_model, tiny_tokenizer

MARKUP = "<script>alert(1)</script><img src=x onerror=alert(1)> [/bold] $\\x$ {{ 7 * 7 }}"
ONE = {"strategies": ["minimal"], "seeds": [0]}


@pytest.fixture(scope="module")
def study(small, tmp_path_factory):
    return compare(**small, output=tmp_path_factory.mktemp("study"))


@pytest.fixture(autouse=True)
def no_pictures(monkeypatch, request):
    """Drawing takes longer than a tiny study's training. The module's `study` is drawn."""
    if "markup" not in request.node.name:
        monkeypatch.setattr(report, "draw_study", lambda *_: [b""] * len(report.PANELS))


@pytest.fixture
def steps(monkeypatch):
    """(strategy, rate, seed) of every optimizer step."""
    taken, step = [], Trainer.step

    def counted(self):
        taken.append((self.config.strategy, self.config.lr, self.config.seed))
        return step(self)

    monkeypatch.setattr(Trainer, "step", counted)
    return taken


def planned(small, **changes):
    options = {name: value for name, value in (small | changes).items() if name != "quiet"}
    return plan_variants(StudyConfig(**options), 0, Given(), World(torch.device("cpu")), notify=False)


def assert_same_adapter(one, other):
    first, second = (load_file(Path(folder) / "adapter_model.safetensors") for folder in (one, other))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert all(weight.any() for weight in first.values())


def outcomes(result):
    return [(t.variant, t.lr, t.seed, t.status, t.scores, [step.loss for step in t.log]) for t in result.trials]


@pytest.mark.parametrize("seed", [0, 1])
def test_the_printed_command_repeats_a_trial_bit_for_bit(study, tmp_path, seed):
    last = study.variants[-1]
    main([*shlex.split(last.command)[1:], "--seed", str(seed), "--samples", "0", "--output", str(tmp_path)])
    assert_same_adapter(tmp_path, trial_folder(study.output, last.name, last.lr, seed))


def test_the_printed_command_repeats_a_trial_whose_options_hold_control_characters(small, tmp_path, capsys):
    text = {"prompt_template": "Q:\t{prompt}\r\nA\u00a0\x1b:", "completion_column": "completion", "lrs": [1e-3]}
    study = compare(**small | ONE | text | {"quiet": False}, output=tmp_path / "my study")
    (line,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith("Repeat"))
    main([*shlex.split(line)[2:], "--samples", "0", "--output", str(tmp_path / "again")])
    assert_same_adapter(tmp_path / "again", study.recommended.folder)


def test_commands_spell_every_kind_of_option():
    from lora_ffn.cli.flags import parse
    from lora_ffn.cli.train import Command

    options = {"system": "-a 'b' $(c)\n", "shuffle": False, "dora": True, "data": ["a b", "c"], "lr": 1e-5}
    options["chat_template_kwargs"] = {"enable_thinking": False}
    assert parse(Command, shlex.split(train_command(options))[2:], "train") == Command(**options)


def test_the_score_is_stock_pefts_loss_on_rows_that_neither_train_nor_choose(study, small, tiny_folder):
    variant = planned(small)[0]
    groups = [set(rows.groups) for rows in (variant.job.data.train, variant.validation, variant.test)]
    assert [len(group) for group in groups] == [42, 6, 12]
    assert len(set.union(*groups)) == 60

    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny_folder), study.variants[0].folder)
    examples = [example for row in variant.test for example in row]
    losses = [model(torch.tensor([e.input_ids]), labels=torch.tensor([e.labels])).loss.item() for e in examples]
    expected = sum(loss * e.label_count for loss, e in zip(losses, examples, strict=True))
    assert study.variants[0].scored[0].scores["loss"] == pytest.approx(
        expected / sum(e.label_count for e in examples), rel=1e-5
    )


def test_losers_stop_early_and_nothing_is_loaded_or_trained_twice(small, tmp_path, steps, monkeypatch):
    calls = []
    for module, name in ((runner, "load_base"), (job, "prepare")):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a, real=real, name=name, **k: calls.append(name) or real(*a, **k))
    compare(**small, output=tmp_path)
    assert calls == ["prepare", "load_base"]
    for strategy in small["strategies"]:
        assert [steps.count((strategy, lr, 0)) for lr in small["lrs"]] == [2, 4, 6]
        assert [steps.count((strategy, lr, 1)) for lr in small["lrs"]] == [0, 0, 6]
    assert not list(tmp_path.glob("trials/*/checkpoints"))


def test_the_files_hold_a_row_for_each_trial(study):
    with open(study.output / "results.csv", encoding="utf-8-sig") as file:
        table = list(csv.DictReader(file))
    assert [(row["strategy"], row["status"]) for row in table] == [
        (strategy, status) for strategy in ("gate_up", "minimal") for status in ["dropped"] * 2 + ["finished"] * 2
    ]
    assert {int(row["trainable"]) for row in table} == {matrices * 2 * 4 * (32 + 48) for matrices in (1, 2)}
    summary = json.loads((study.output / "results.json").read_bytes())
    assert summary["verdict"]["sentence"] == study.recommendation
    assert [trial["loss"] for trial in summary["trials"]] == [trial.scores.get("loss") for trial in study.trials]
    assert (study.output / "study.png").read_bytes().startswith(b"\x89PNG")


def test_a_trial_records_the_drift_of_its_adapter(study, tiny_folder):
    variant = study.variants[0]
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny_folder), variant.folder)
    assert 0 < variant.scored[0].drift == pytest.approx(drift(model, tiny_tokenizer()), rel=1e-3)
    assert read_run(variant.folder).results["drift"] == variant.scored[0].drift
    assert f"<td>{variant.drift:.2g}</td>" in (study.output / "report.html").read_text(encoding="utf-8")


def test_by_default_a_trial_is_a_third_of_a_run_at_the_default_rate_and_all_held_out_rows_score_it(tiny_folder):
    rows = Given(rows=[{"prompt": f"{i}", "completion": "a"} for i in range(1000)])

    def plan(**options):
        config = StudyConfig(model=tiny_folder, strategies="minimal", **options)
        [one] = plan_variants(config, 0, rows, World(torch.device("cpu")), notify=False)
        return one.job.schedule.steps, len(one.lrs), len(one.validation), len(one.test)

    assert plan() == (57, 1, 0, 100)
    assert plan(optimizer="adamw") == (3 * 57, 3, 50, 50)


def test_close_calls_gain_seeds_and_a_resumed_study_adds_only_the_new_ones(small, tmp_path, steps, monkeypatch):
    monkeypatch.setattr("lora_ffn.studies.standings.Standings.is_futile", False)  # these options keep every call open
    options = {name: value for name, value in small.items() if name not in ("seeds", "lrs", "choose_rows")}
    options |= {"max_steps": 1, "samples": 0, "margin": 0, "confidence": 0.99999, "output": tmp_path}
    first = compare(**options, max_seeds=3)
    assert (first.verdict.kind, first.seeds, first.choose_rows, len(steps)) == ("too_thin", [0, 1, 2], 0, 6)
    with pytest.raises(LoraFfnError, match="no rows aside"):
        compare(**options, resume=True, lrs=[1e-3, 1e-2])
    assert compare(**options, resume=True, max_seeds=4).seeds == [0, 1, 2, 3]
    assert [seed for *_, seed in steps[6:]] == [3, 3]


def test_a_variant_that_one_seed_ruins_is_named(study):
    steady, other = study.variants
    first, second = other.scored
    ruined = replace(other, scored=[first, replace(second, scores={"loss": 3 * first.scores["loss"]})])
    assert not any("over the seeds" in note for note in caveats(study))
    [note] = [note for note in caveats(replace(study, variants=[steady, ruined])) if "over the seeds" in note]
    assert other.name in note


def test_a_study_grows_without_repeating_a_trial(study, small, tmp_path, steps):
    shutil.copytree(study.output, tmp_path, dirs_exist_ok=True)
    grown = small | {"seeds": [2, 0, 1], "strategies": ["down", "gate_up", "minimal"]}
    result = compare(**grown, output=tmp_path, resume=True)
    assert all(strategy == "down" or seed == 2 for strategy, _, seed in steps)
    assert all(outcome in outcomes(result) for outcome in outcomes(study))
    assert [len(variant.scored) for variant in result.variants] == [3, 3, 3]


@pytest.fixture
def first_release(tmp_path, monkeypatch):
    """The options of a stored study, whose copy is the working directory."""
    tests = Path(__file__).parents[1]
    for stored in (tests / "training" / "format-1", tests / "studies" / "format-2"):
        shutil.copytree(stored, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("options.json").read_bytes())


def test_a_study_that_the_first_release_left_unfinished_ends_as_it_would_have(first_release, steps):
    result = compare(**first_release, resume=True)
    assert len(steps) == 3
    for trial, (*facts, scores) in zip(result.trials, json.loads(Path("unbroken.json").read_bytes()), strict=True):
        assert [trial.lr, trial.seed, trial.status] == facts and trial.scores == pytest.approx(scores, rel=1e-5)


def test_a_study_of_the_first_release_keeps_its_three_seeds(first_release):
    result = compare(**first_release | {"seeds": []}, resume=True)
    assert [(trial.seed, trial.drift is None) for trial in result.recommended.scored] == [
        (0, True),
        (1, False),
        (2, False),
    ]


def test_a_study_gains_a_rate(study, small, tmp_path):
    compare(**small | ONE | {"lrs": small["lrs"][:2]}, output=tmp_path)
    result = compare(**small | ONE, output=tmp_path, resume=True)
    assert_same_adapter(result.recommended.folder, study.variants[1].folder)


@pytest.mark.parametrize("stop_at", [3, 7, 12])
def test_a_stopped_study_resumes_to_the_same_results(study, small, tmp_path, steps, monkeypatch, stop_at):
    step = Trainer.step

    def stopped(self):
        done = step(self)
        if len(steps) == stop_at:
            signal.raise_signal(signal.SIGTERM)
        return done

    monkeypatch.setattr(Trainer, "step", stopped)
    options = small | {"strategies": ["gate_up"], "output": tmp_path}
    with pytest.raises(LoraFfnError, match="--resume"):
        compare(**options)
    assert outcomes(compare(**options, resume=True)) == outcomes(study)[:4]
    assert len(set(steps)) == 4 and len(steps) <= 18 + 1  # only the abandoned step is begun twice


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({}, "already holds a study"),
        ({"resume": True, "max_steps": 7}, "--max-steps was 6 and is now 7"),
        ({"resume": True, "metrics": "bleu"}, "--metrics was"),
        ({"resume": True, "score_rows": 5}, "scoring rows was 12 and is now 5"),
        ({"resume": True, "system": "Be brief."}, "fingerprint was"),
    ],
)
def test_a_stored_study_is_never_mixed_with_another(study, small, changes, message):
    before = (study.output / "study.json").read_bytes()
    with pytest.raises(LoraFfnError, match=message):
        compare(**small | changes, output=study.output)
    assert (study.output / "study.json").read_bytes() == before


def test_a_study_whose_template_prints_the_date_resumes_on_a_later_day(small, tmp_path, steps):
    (tmp_path / "dated.jinja").write_text("{{ strftime_now('%d %b %Y') }}" + CHATML)
    options = small | ONE | {"lrs": [1e-3], "chat_template": tmp_path / "dated.jinja", "output": tmp_path / "study"}
    compare(**options, template_date="2020-02-02")
    steps.clear()
    grown = compare(**options | {"strategies": ["minimal", "down"]}, resume=True)
    assert {strategy for strategy, *_ in steps} == {"down"}
    assert [variant.options["template_date"] for variant in grown.variants] == ["2020-02-02"] * 2


def test_other_weights_under_the_same_name_are_refused(small, tmp_path):
    options = small | ONE | {"model": tiny_model(), "tokenizer": tiny_tokenizer(), "lrs": 1e-3, "output": tmp_path}
    compare(**options)
    with pytest.raises(LoraFfnError, match="weights have changed"):
        compare(**options | {"model": tiny_model(initializer_range=0.2), "seeds": [0, 1]}, resume=True)


def test_overwriting_a_study_keeps_only_its_edited_cards(study, small, tmp_path):
    shutil.copytree(study.output, tmp_path, dirs_exist_ok=True)
    card = tmp_path / "trials" / study.variants[0].folder.name / "README.md"
    card.write_text("mine")
    new = compare(**small | ONE | {"lrs": [3e-3]}, output=tmp_path, overwrite=True).recommended.folder
    assert list(card.parent.iterdir()) == [card] and card.read_text() == "mine"
    assert set(tmp_path.glob("trials/*-lr*")) == {card.parent, new}


def test_a_folder_in_use_or_with_other_files_is_left_alone(study, small, tmp_path):
    with FileLock(study.output / ".lock"), pytest.raises(LoraFfnError, match="Another run"):
        compare(**small, output=study.output, overwrite=True)
    (tmp_path / "results.csv").write_text("mine")
    with pytest.raises(LoraFfnError, match="not a study folder"):
        compare(**small, output=tmp_path, overwrite=True)
    assert (tmp_path / "results.csv").read_text() == "mine"


def test_a_diverging_rate_or_variant_does_not_end_the_study(study, small, tmp_path):
    variants = {"wild": {"lr": 1e30}, "tame": {"strategy": "minimal"}}
    options = small | {"strategies": ["full", "gate_up", "minimal"], "lrs": [1e-2, 1e38], "seeds": [0]}
    result = compare(**options, variants=variants, output=tmp_path)
    assert [trial.status for trial in result.variants[0].trials] == ["diverged"]
    assert (result.variants[0].scores, result.recommended.name, result.recommended.lr) == ({}, "tame", 1e-2)
    assert_same_adapter(result.recommended.folder, study.variants[1].folder)


def test_the_runner_up_takes_over_from_a_rate_that_diverges_late(small, tmp_path, monkeypatch):
    step = Trainer.step

    def failing(self):
        if self.config.lr == 1e-2 and len(self.log) == 4:
            raise Diverged.at(5, "loss")
        return step(self)

    monkeypatch.setattr(Trainer, "step", failing)
    result = compare(**small | ONE, output=tmp_path)
    assert [trial.status for trial in result.trials] == ["dropped", "finished", "diverged"]
    assert result.recommended.lr == 1e-3


def test_ranks_keep_the_scale_and_can_hold_the_parameters_equal(small):
    options = {"strategies": ["full", "gate_up", "minimal"], "rank": 16, "alpha": 32, "ranks": [3, 6]}
    plans = [variant.job.plan for variant in planned(small, **options, equal="parameters")]
    assert [(plan.rank, plan.alpha) for plan in plans] == [(2, 4), (4, 8), (3, 6), (6, 12), (6, 12), (12, 24)]
    assert [plan.trainable for plan in plans] == [960, 1920] * 3


def test_named_variants_on_an_own_metric_leave_a_loaded_model_as_found(rows, tmp_path):
    model = tiny_model().train()
    before, modules = {name: p.clone() for name, p in model.state_dict().items()}, list(model.modules())
    random_state = torch.get_rng_state()

    def length(prediction, references):
        return len(prediction)

    result = compare(
        model=model,
        tokenizer=tiny_tokenizer(),
        data=rows,
        variants={"../plain": {}, "DoRA": {"dora": True}, "briefed": {"system": "Be brief."}},
        metrics=length,
        **{"lrs": 1e-3, "seeds": 0, "max_steps": 2, "batch_size": 4, "max_new_tokens": 3, "samples": 0},
        output=tmp_path,
        quiet=True,
    )
    assert [list(variant.scores) for variant in result.variants] == [["length", "loss"]] * 3
    assert all(variant.folder.parent == tmp_path / "trials" for variant in result.variants)
    assert result.recommended.command is None
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert list(model.modules()) == modules and model.training and all(p.requires_grad for p in model.parameters())
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"eval_fraction": 0}, "needs held-out rows"),
        ({"choose_rows": 0}, "no rows aside"),
        ({"min_seeds": 6}, "Raise --max-seeds"),
        ({"eval_every": 2}, "cannot use --eval-every"),
        ({"metrics": "blue"}, 'Did you mean "bleu"'),
        ({"variants": {"a": {"rnak": 2}}}, 'Variant "a".*Did you mean "rank"'),
        ({"variants": {"a": {"seed": 2}}}, "same for all variants"),
        ({"variants": {"a": {}, "b": {"learn": "all"}}}, "losses cannot be compared"),
        ({"variants": {"a": {}, "b": {"eval_fraction": 0.5}}}, "different rows"),
    ],
)
def test_bad_studies_are_refused_before_anything_is_written(small, tmp_path, changes, message):
    options = {name: value for name, value in small.items() if name != "strategies"}
    with pytest.raises(LoraFfnError, match=message):
        compare(**options | changes, output=tmp_path / "study")
    assert not (tmp_path / "study").exists()


def test_markup_in_data_and_names_stays_text(small, tmp_path, capsys):
    class Page(HTMLParser):
        tags, text = (), ""

        def handle_starttag(self, tag, attributes):
            self.tags += ((tag, dict(attributes)),)

        def handle_data(self, data):
            self.text += data

    options = {name: value for name, value in small.items() if name != "strategies"}
    options |= {"data": [{"prompt": f"{i} {MARKUP}", "completion": f"</td>{MARKUP}"} for i in range(10)]}
    options |= {"lrs": 1e-3, "seeds": 0, "max_steps": 2, "quiet": False, "output": tmp_path}
    compare(**options, variants={f"={MARKUP}": {}, "plain": {"rank": 2}})
    page = Page()
    page.feed((tmp_path / "report.html").read_text(encoding="utf-8"))
    assert f"</td>{MARKUP}" in page.text and f"={MARKUP}" in page.text
    assert not [tag for tag, _ in page.tags if tag in ("script", "link", "a")]
    assert [attributes["src"][:15] for _, attributes in page.tags if "src" in attributes] == ["data:image/png;"] * 4
    assert f"\"'={MARKUP}" in (tmp_path / "results.csv").read_text(encoding="utf-8-sig")
    shown = capsys.readouterr().out
    assert MARKUP in shown and " left" in shown and "too thin" in shown


def flags(small, output):
    words = train_command({name: value for name, value in small.items() if not isinstance(value, list)})
    words = [word for word in shlex.split(words)[2:] if word != "--quiet"]
    for name in ("strategies", "lrs", "seeds"):
        words += [f"--{name}", *map(str, small[name])]
    return [*words, "--output", str(output)]


def test_the_command_prints_only_json(study, small, capsys, steps):
    main(["compare", *flags(small, study.output), "--resume", "--json"])
    assert json.loads(capsys.readouterr().out)["verdict"]["sentence"] == study.recommendation
    assert not steps


RECIPE = str(Path(__file__).parents[2] / "recipes" / "compare.py")


@pytest.mark.slow
def test_two_processes_give_the_results_of_one(study, small, tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "ACCELERATE_USE_CPU": "true"}
    command = [*launcher, "--master-port=29617", RECIPE, *flags(small, tmp_path)]
    shown = subprocess.run(command, env=environment, check=True, timeout=300, stdout=subprocess.PIPE, text=True).stdout
    assert shown.count("Verdict") == 1
    assert 0 < shown.count(": loss ") < 4  # the other process finished the rest
    assert outcomes(compare(**small, output=tmp_path, resume=True)) == outcomes(study)


@pytest.mark.slow
def test_a_killed_study_resumes_to_the_same_results(study, small, tmp_path):
    with subprocess.Popen([sys.executable, RECIPE, *flags(small, tmp_path)]) as process:
        while process.poll() is None and len(list(tmp_path.glob("trials/*/trial.json"))) < 4:
            time.sleep(0.01)
        process.kill()
    assert not (tmp_path / "results.csv").exists()
    assert outcomes(compare(**small, output=tmp_path, resume=True)) == outcomes(study)
