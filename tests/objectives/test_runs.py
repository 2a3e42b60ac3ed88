"""Preference runs, through the public functions."""

import json
import math
import shutil

import pytest
import torch
from peft import PeftModel
from rich.console import Console
from transformers import AutoModelForCausalLM

import lora_ffn
from lora_ffn import LoraFfnError
from lora_ffn.cli import main
from lora_ffn.objectives.checks import fading
from lora_ffn.runs.log import Step
from lora_ffn.runs.record import read_run
from tests.data.support import write_jsonl
from tests.objectives.support import TOKENIZER, labelled, pairs, reply_logprobs, rows_for
from tests.tiny import randomize_adapters, tiny_model
from tests.training.support import Crash, assert_close, assert_identical, crash_at, sums, two_ranks


@pytest.fixture(scope="module")
def options(tiny_folder, start):
    """Nine rows in steps of 4, 4 and 1, for two epochs."""
    options = {"model": tiny_folder, "init_adapter": start, "data": pairs(9), "eval_data": pairs(4, 20), "lr": 5e-3}
    return options | {"dtype": "float32", "batch_size": 4, "epochs": 2, "samples": 0, "quiet": True}


@pytest.fixture(scope="module")
def tuned(options, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    files = {name: write_jsonl(folder / f"{name}.jsonl", options[name]) for name in ("data", "eval_data")}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ACCELERATE_USE_CPU", "true")
        return lora_ffn.finetune(**options | files, output=folder / "run")


@pytest.mark.parametrize(
    ("rows", "changes", "named"),
    [
        (pairs(4), {}, "dpo on pairs"),
        (labelled(4), {}, "kto on replies labelled"),
        (pairs(4), {"completion_column": "chosen"}, "sft on replies"),
    ],
    ids=["dpo", "kto", "sft"],
)
def test_the_data_chooses_the_objective_and_the_run_says_which(options, tmp_path, capsys, rows, changes, named):
    changes |= {"data": rows, "eval_data": rows[:2], "max_steps": 1, "lr": None, "quiet": False, "samples": 2}
    result = lora_ffn.finetune(**options | changes, output=tmp_path)
    shown = capsys.readouterr().out
    assert f"Objective  {named}" in shown and ("reward accuracy" in shown) == ("sft" not in named)
    assert read_run(tmp_path).settings["objective"] == named[:3]
    adapter = json.loads((tmp_path / "adapter_config.json").read_bytes())
    supervised = 7e-3 * 8 * adapter["r"] ** 0.5 / adapter["lora_alpha"]
    share = 1 if "sft" in named else 0.01  # at a tenth, DPO undoes what supervised training taught
    assert read_run(tmp_path).settings["lr"] == pytest.approx(share * supervised, rel=0.05)
    assert {sample.expected for sample in result.samples} <= {row["chosen"] for row in pairs(4)}


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"objective": "sft"}, "preference data"),
        ({"objective": "dpo", "data": sums(3)}, "row 1: no column holds a rejected reply"),
        ({"objective": "kto"}, "row 1: no column says"),
        ({"objective": "dpo", "data": None}, "demo task has no preferences"),
        ({"objective": "ppo"}, "--objective cannot be"),
        ({"beta": 0.1, "data": sums(3)}, "--beta is for --objective dpo"),
        ({"simpo_gamma": 1}, "--simpo-gamma is for --objective simpo"),
        ({"beta": 0}, "--beta 0"),
        ({"dropout": 0.1}, "dpo trains without dropout"),
        ({"data": labelled(3)[1:]}, "labelled good.*--completion-column"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(options, tmp_path, changes, problem):
    with pytest.raises(LoraFfnError, match=problem):
        lora_ffn.finetune(**options | {"eval_data": None} | changes, output=tmp_path / "run")
    assert not (tmp_path / "run/run.json").exists()


def test_lopsided_labels_are_noticed_with_the_weight_that_evens_them(tiny_folder):
    rows = [row | {"label": i > 0} for i, row in enumerate(labelled(6))]
    for weight, noticed in ((None, True), (5, False)):
        preview = lora_ffn.preview_data(model=tiny_folder, data=rows, eval_fraction=0, bad_weight=weight)
        assert any("--bad-weight 5" in notice for notice in preview.data.notices) == noticed


@pytest.mark.parametrize("objective", ["dpo", "kto"])
def test_a_run_killed_in_its_second_epoch_resumes_bit_for_bit_in_bfloat16(options, tmp_path, objective):
    options = options | {"data": rows_for(objective, 9), "eval_data": rows_for(objective, 4, 20)}
    options |= {"dtype": "bfloat16", "save_every": 1, "micro_batch_tokens": 60}
    whole = lora_ffn.finetune(**options, output=tmp_path / "whole")
    with pytest.raises(Crash):
        lora_ffn.finetune(**options, output=tmp_path / "broken", on_step=crash_at(4))
    assert_identical(lora_ffn.finetune(**options, output=tmp_path / "broken", resume=True).output, whole.output)


def test_resuming_with_another_reference_or_objective_is_refused(options, start, tuned, tmp_path):
    options = options | {"init_adapter": shutil.copytree(start, tmp_path / "start"), "output": tmp_path / "run"}
    with pytest.raises(Crash):
        lora_ffn.finetune(**options, on_step=crash_at(1))
    with pytest.raises(LoraFfnError, match="--objective was 'dpo' and is now 'ipo'"):
        lora_ffn.finetune(**options, resume=True, objective="ipo")
    shutil.copy(tuned.output / "adapter_model.safetensors", tmp_path / "start")
    with pytest.raises(LoraFfnError, match="the reference, have changed"):
        lora_ffn.finetune(**options, resume=True)


def test_any_split_into_passes_or_ranks_gives_the_same_run(options, tuned, tmp_path):
    for tokens in (20, 60):
        assert_close(
            lora_ffn.finetune(**options, micro_batch_tokens=tokens, output=tmp_path / f"{tokens}").output, tuned.output
        )
    for name, shard in (("ranks", False), ("shards", True)):
        assert two_ranks(options | {"output": tmp_path / name, "shard": shard}, tmp_path)[0] == [0, 0]
        assert_close(tmp_path / name, tuned.output)


def test_kto_is_the_same_on_two_ranks(options, tmp_path):
    options = options | {"data": labelled(9), "eval_data": labelled(4, 20), "init_adapter": None}
    options["lr"] = 2e-2  # a reward near zero would be mostly its log-probabilities' rounding
    assert two_ranks(options | {"output": tmp_path / "ranks"}, tmp_path)[0] == [0, 0]
    assert_close(tmp_path / "ranks", lora_ffn.finetune(**options, output=tmp_path / "one").output)


def test_a_4_bit_base_trains_on_pairs(options, tmp_path):
    steps = lora_ffn.finetune(**options | {"data": pairs(4), "epochs": 4}, quantize="nf4", output=tmp_path).steps
    assert steps[0].loss == pytest.approx(math.log(2)) and steps[-1].loss < 0.67


@torch.no_grad()
def stock_figures(adapter, reference, rows):
    models = [PeftModel.from_pretrained(tiny_model(), folder) for folder in (adapter, reference)]
    own, before = torch.tensor(
        [[[reply_logprobs(m, r["prompt"], r[s]).sum() for s in ("chosen", "rejected")] for r in rows] for m in models]
    )
    margins = 0.1 * (own - before) @ torch.tensor([1.0, -1.0])
    figures = {"reward_accuracy": (margins > 0).float(), "reward_margin": margins}
    figures |= {"chosen_logprob": own[:, 0], "rejected_logprob": own[:, 1]}
    return {name: values.mean().item() for name, values in figures.items()}


def test_the_log_and_eval_measure_against_the_starting_adapter_as_stock_peft_does(tuned, start):
    expected = stock_figures(tuned.output, start, pairs(4, 20))
    result = lora_ffn.evaluate(tuned.output, dtype="float32")
    for found in (tuned.held_out, result.totals):
        assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-4)
    chosen = lora_ffn.evaluate(tuned.output, data=pairs(4, 20), completion_column="chosen", dtype="float32")
    assert result.totals["loss"] == pytest.approx(chosen.totals["loss"], rel=1e-5)
    assert result.base.totals.keys() == {"loss", "perplexity", "chosen_logprob", "rejected_logprob"}
    assert tuned.eval_loss_before == pytest.approx(math.log(2))
    assert "eval_reward_accuracy" in json.loads((tuned.output / "metrics.jsonl").read_text().splitlines()[-1])


def test_the_starting_adapters_token_rows_are_part_of_the_reference(options, tmp_path):
    model = lora_ffn.add_adapters(tiny_model(), rank=4, tokens=range(3, 250))
    randomize_adapters(model).save_pretrained(tmp_path / "start")
    run = lora_ffn.finetune(**options | {"init_adapter": tmp_path / "start"}, output=tmp_path / "run")
    expected = stock_figures(run.output, tmp_path / "start", pairs(4, 20))["reward_margin"]
    scored = lora_ffn.evaluate(run.output, data=pairs(4, 20), base=False, dtype="float32")
    for found in (run.held_out, scored.totals):
        assert found["reward_margin"] == pytest.approx(expected, abs=1e-4)


def test_eval_never_takes_another_adapter_for_a_reference_that_has_moved(tuned, start, tmp_path, caplog):
    run = shutil.copytree(tuned.output, tmp_path / "run")
    (run / "run.json").write_text((run / "run.json").read_text().replace(str(start), str(tmp_path / "gone")))
    assert "reward_margin" not in lora_ffn.evaluate(run, base=False).totals and "--reference" in caplog.text
    with pytest.raises(LoraFfnError, match="holds other weights"):
        lora_ffn.evaluate(run, reference=run)
    found = lora_ffn.evaluate(run, reference=start, base=False, dtype="float32").totals
    assert found["reward_margin"] == pytest.approx(tuned.held_out["reward_margin"], abs=1e-4)


def test_eval_of_labelled_rows_agrees_with_the_run_and_compares_replies_with_the_good_ones(options, tmp_path):
    held_out = labelled(5, 20)
    result = lora_ffn.finetune(**options | {"data": labelled(9), "eval_data": held_out}, output=tmp_path)
    scored = lora_ffn.evaluate(tmp_path, data=held_out, metrics=["loss", "exact_match"], base=False, dtype="float32")
    for name in ("reward_accuracy", "reward_margin", "chosen_logprob", "rejected_logprob"):
        assert scored.totals[name] == pytest.approx(result.held_out[name], abs=1e-4)
    assert [p.references for p in scored.scores.predictions] == [[r["completion"]] for r in held_out if r["label"]]


def test_one_adapter_comes_out_and_merges_and_exports(tuned, tmp_path):
    ids = torch.arange(3, 20)[None]
    lora_ffn.merge(tuned.output, output=tmp_path / "merged")
    lora_ffn.export(tuned.output, output=tmp_path / "exported", model="someone/tiny")
    expected = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")(input_ids=ids).logits
    for folder in (tuned.output, tmp_path / "exported"):
        logits = PeftModel.from_pretrained(tiny_model(), folder)(input_ids=ids).logits
        torch.testing.assert_close(logits, expected, rtol=1e-4, atol=1e-4)
    assert "DPO, beta 0.1" in (tmp_path / "exported/README.md").read_text()
    assert not any(
        str(tuned.output.parent.parent).encode() in f.read_bytes() for f in (tmp_path / "exported").iterdir()
    )


def test_a_study_ranks_by_reward_accuracy_and_each_trial_equals_its_own_run(options, tmp_path):
    options = options | {"eval_data": pairs(8, 20), "epochs": 1, "seeds": [0], "output": tmp_path / "study"}
    with pytest.raises(LoraFfnError, match="different references"):
        lora_ffn.compare(**options, variants={"dpo": {}, "simpo": {"objective": "simpo"}})
    study = lora_ffn.compare(**options, variants={"dpo": {}, "ipo": {"objective": "ipo"}}, lrs=[2e-3, 5e-3])
    assert study.metric == "reward_accuracy" and "reward_margin" in (study.output / "results.csv").read_text()
    best = study.variants[1]
    rows = {"data": options["data"], "eval_data": options["eval_data"]}
    again = lora_ffn.finetune(**best.options, **rows, samples=0, quiet=True, output=tmp_path / "again")
    assert [step.loss for step in again.steps] == [step.loss for step in best.scored[0].log]


def test_the_data_command_shows_both_sides(tiny_folder, tmp_path, capsys):
    Console(width=120).print(lora_ffn.preview_data(model=tiny_folder, data=pairs(3), examples=1))
    shown = capsys.readouterr().out
    assert shown.index("Row 1, chosen") < shown.index("⟦0<|im_end|>⟧") < shown.index("Row 1, rejected")
    main(["data", "--model", tiny_folder, "--data", str(write_jsonl(tmp_path / "kto.jsonl", labelled(3))), "--json"])
    assert [json.loads(line)["side"] for line in capsys.readouterr().out.splitlines()] == ["bad", "good", "good"]


def test_a_run_warns_once_when_both_sides_fall(options, tmp_path, caplog):
    """The sides are nearly the same, so whatever lowers the rejected one lowers both."""
    model, rows = tiny_model(), [{"prompt": "q", "chosen": "aaaaaaa", "rejected": "aaaaaaaaaa"}]
    model.lm_head.weight.data *= 8  # else no token can be much less likely than another
    options = options | {"model": model, "data": rows, "eval_data": None, "eval_fraction": 0, "epochs": 8, "lr": 0.05}
    steps = lora_ffn.finetune(**options, tokenizer=TOKENIZER, output=tmp_path).steps
    assert steps[-1].metrics["chosen_logprob"] < 1.25 * steps[0].metrics["chosen_logprob"]
    assert caplog.text.count("chosen replies have become much less likely") == 1


@pytest.mark.parametrize("has_reference", [True, False])
@pytest.mark.parametrize(
    ("before", "after", "warns"), [(-2, -3, False), (-2, -6, True), (-300, -320, False), (-300, -400, True)]
)
def test_much_less_likely_allows_for_the_replies_length(has_reference, before, after, warns):
    figures = [{"chosen_logprob": now, "chosen_reward": 0.1 * (now - before)} for now in [before] * 5 + [after] * 5]
    log = [Step(number, 0, 0, 0, 0, 0, metrics=metrics) for number, metrics in enumerate(figures, 1)]
    assert bool(fading(has_reference, log, lora_ffn.TrainConfig(beta=0.1))) == warns
