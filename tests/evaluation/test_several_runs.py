"""`eval A B`, a user's metric from the shell, and each row's figures."""

import json

import pytest
from peft import PeftModel
from scipy import stats

from lora_ffn import LoraFfnError, compare, evaluate, finetune, preview_data
from lora_ffn.cli import main
from lora_ffn.evaluation.pairing import same_rows
from tests.evaluation.test_evaluate import stock_loss
from tests.tiny import tiny_model

METRIC = """
def sizes(prediction, references, prompt):
    return {"reply": len(prediction), "cats": len(references[0]) if "cat" in prompt else None}
"""


@pytest.fixture(scope="module")
def train(run, tiny_folder, tmp_path_factory):
    def train(**changes):
        data = {"data": run.parent / "rows.csv", "prompt_column": "q", "completion_column": "a", "eval_fraction": 0.2}
        options = {"max_steps": 1, "dtype": "float32", "samples": 0, "engine": "plain", "optimizer": "adamw"}
        output = tmp_path_factory.mktemp("other")
        return finetune(model=tiny_folder, output=output, quiet=True, **data | options | changes).output

    return train


@pytest.fixture(scope="module")
def brief(train):
    return train()


def test_runs_are_compared_row_by_row_each_in_its_own_format(run, brief, rows, tmp_path):
    cats, options = rows[::2], {"dtype": "float32", "metrics": "loss"}
    result = evaluate([brief, run], data=cats, predictions=tmp_path / "p.jsonl", **options)
    assert result.totals[str(run)] == evaluate(run, data=cats, base=False, **options).totals
    saved = [json.loads(line) for line in (tmp_path / "p.jsonl").read_text().splitlines()]
    assert [row["prompt"] for row in saved] == [row["q"] for row in cats]
    before, after = ([row[f"{name}:loss"] for row in saved] for name in (brief, run))
    assert after[0] == pytest.approx(stock_loss(PeftModel.from_pretrained(tiny_model(), run), cats[:1]), rel=1e-3)
    _, interval = result.changes()[str(run)]["loss"]
    assert interval == pytest.approx(tuple(stats.ttest_rel(after, before).confidence_interval()))
    assert f"Against {brief.name}, run is measurably lower in loss." in str(result)


def test_the_shell_compares_on_the_held_out_rows(run, brief, capsys):
    main(["eval", str(brief), str(run), "--json"])
    summary = json.loads(capsys.readouterr().out)
    assert summary["rows"] == 5
    assert [own["exact_match"] for own in summary["runs"].values()] == [0, 1]
    assert summary["changes"][str(run)]["exact_match"] == 1


def test_no_run_is_scored_on_rows_that_it_trained_on(run, train):
    wider, apart = (
        train(eval_fraction=0.5, seed=1),
        train(eval_data=[run.parent / "rows.csv"], prompt_column=None, prompt_template="{q}?"),
    )
    first, second = (
        {row.prompt for row in evaluate(own, metrics="loss", base=False).scores.losses} for own in (run, wider)
    )
    result = evaluate(run, wider, metrics="loss")
    assert all({row.prompt for row in own.losses} == first & second != first for own in result.runs.values())
    assert result.left_out == {"not held out by every run": len(first - second)}
    with pytest.raises(LoraFfnError, match="no held-out row in common"):
        evaluate(run, apart)
    assert evaluate(run, apart, data=run.parent / "rows.csv", metrics="loss").summary()["rows"] == 24
    with pytest.raises(LoraFfnError, match="named twice"):
        evaluate(run, run)


def test_rows_that_one_run_leaves_out_and_losses_of_other_tokens_are_not_compared(run, train):
    short = train(max_length=40, learn="all")
    data = [{"q": "cat " * count, "a": "mew"} for count in (9, 1, 2)]
    result = evaluate(run, short, data=data, metrics=["loss", "exact_match"])
    assert [[p.prompt for p in own.predictions] for own in result.runs.values()] == [["cat ", "cat cat "]] * 2
    assert list(result.changes()[str(short)]) == ["exact_match"]
    assert "losses are not compared" in str(result)


def test_a_pair_is_not_taken_for_another_with_the_same_chosen_reply(tiny_folder):
    sides = [("cat", "woof " * 20), ("cat", "moo"), ("dog", "moo"), ("cow", "baa")]
    data = [{"prompt": prompt, "chosen": "mew", "rejected": rejected} for prompt, rejected in sides]
    corpora = [
        preview_data(model=tiny_folder, data=data, eval_fraction=0, max_length=length).data.train
        for length in (60, 200)
    ]
    assert list(map(len, corpora)) == [3, 4]
    first, second = same_rows(corpora, whole=False, held_out=False)
    assert list(first) == list(second) == list(corpora[1])[2:]


def test_a_metric_from_a_file_may_give_several_figures(run, rows, tmp_path, capsys):
    (tmp_path / "mine.py").write_text(METRIC)
    data = ["--data", str(run.parent / "rows.csv"), "--predictions", str(tmp_path / "p.jsonl")]
    main(["eval", str(run), *data, "--metrics", f"{tmp_path}/mine.py:sizes", "--no-base", "--json"])
    summary = json.loads(capsys.readouterr().out)
    assert (summary["sizes/reply"], summary["sizes/cats"]) == (3.5, 3)
    cat, dog, *_ = map(json.loads, (tmp_path / "p.jsonl").read_text().splitlines())
    assert (cat["sizes/cats"], dog["sizes/cats"], dog["sizes/reply"], dog["loss"] > 0) == (3, None, 4, True)


def test_a_metrics_first_figure_decides_a_study(tiny_folder, rows, tmp_path):
    (tmp_path / "mine.py").write_text(METRIC)
    data = {"data": rows[:8], "eval_data": rows[8:], "prompt_column": "q", "completion_column": "a"}
    grid = {"strategies": ["minimal"], "lrs": [1e-3], "seeds": [0], "max_steps": 1, "samples": 0, "engine": "plain"}
    study = compare(
        model=tiny_folder, metrics=f"{tmp_path}/mine.py:sizes", output=tmp_path / "s", quiet=True, **data, **grid
    )
    assert study.metric == "sizes/reply"


def test_predictions_of_pairs_carry_the_chosen_replys_loss(run, tmp_path):
    pairs = [{"prompt": f"cat {i}", "chosen": "mew" * i, "rejected": "woof"} for i in (1, 2)]
    result = evaluate(run, data=pairs, predictions=tmp_path / "p.csv", dtype="float32", base=False)
    tuned = PeftModel.from_pretrained(tiny_model(), run)
    expected = [stock_loss(tuned, [{"q": pair["prompt"], "a": pair["chosen"]}]) for pair in pairs]
    assert [row["loss"] for row in result.table()] == pytest.approx(expected, rel=1e-3)
    assert result.table()[0]["prediction"] == "mew"
