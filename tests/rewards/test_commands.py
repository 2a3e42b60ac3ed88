"""`eval --reward`, `compare --reward` and the flags."""

import json
from statistics import fmean

import pytest

from lora_ffn import LoraFfnError, compare, evaluate, finetune, generate
from lora_ffn.cli import main
from tests.data.support import write_jsonl
from tests.rewards.support import letters

REWARD = "tests.rewards.support:letters"


def test_flags_train_and_eval_repeats_the_held_out_reward(tiny_folder, tmp_path, capsys):
    data, run = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": f"Say {i}"} for i in range(20)]), str(tmp_path / "run")
    rewards = ["--reward", REWARD, "regex:[a-m]", "--reward-weights", "1", "-0.5"]
    sizes = [
        "--generations",
        "3",
        "--max-new-tokens",
        "5",
        "--max-steps",
        "2",
        "--eval-fraction",
        "0.3",
        "--lr",
        "0.03",
    ]
    main(
        ["train", "--model", tiny_folder, "--dtype", "float32", "--data", str(data), "--output", run, *rewards, *sizes]
    )
    results = json.loads((tmp_path / "run/run.json").read_text())["results"]
    capsys.readouterr()

    main(["eval", run, "--dtype", "float32", "--json", "--predictions", str(tmp_path / "replies.jsonl"), *rewards])
    scores = json.loads(capsys.readouterr().out)
    for name in ("reward", "reward/letters", "reward/regex"):
        assert scores[name] == pytest.approx(results["held_out"][name])
        assert scores["base"][name] == pytest.approx(results["held_out_before"][name])
    assert scores["change"]["reward"] != 0
    replies = [json.loads(line) for line in (tmp_path / "replies.jsonl").read_text().splitlines()]
    assert [reply["reward/letters"] for reply in replies] == letters([reply["prediction"] for reply in replies])
    with pytest.raises(LoraFfnError, match="pass --reward"):
        evaluate(run)


def test_a_supervised_run_is_scored_on_its_own_held_out_rows(run):
    asked = []

    def knows_the_animal(completions, q, a):
        asked.extend(q)
        return [reply == answer for reply, answer in zip(completions, a, strict=True)]

    expected = evaluate(run, metrics="exact_match", dtype="float32")
    result = evaluate(run, reward=["exact_match", knows_the_animal], max_new_tokens=8, dtype="float32")
    assert set(asked) == {prediction.prompt for prediction in expected.scores.predictions}
    assert result.totals == {"reward": 2, "reward/exact_match": 1, "reward/knows_the_animal": 1}
    assert result.base.totals["reward"] == expected.base.totals["exact_match"] == 0
    with pytest.raises(LoraFfnError, match="takes the place of --metrics"):
        evaluate(run, reward="json", metrics="loss")


def test_a_bare_model_is_scored_on_the_rows_that_a_reward_applies_to(tiny_folder):
    rows = [{"prompt": f"Say {i}", "counts": i % 2} for i in range(6)]
    options = {"data": rows, "max_new_tokens": 6, "dtype": "float32"}

    def some(completions, counts):
        return [score if own else None for score, own in zip(letters(completions), counts, strict=True)]

    replies = [reply.completion for reply in generate(tiny_folder, **options)]
    assert evaluate(tiny_folder, reward=some, **options).totals == {
        "reward": pytest.approx(fmean(letters(replies[1::2])))
    }
    with pytest.raises(LoraFfnError, match="Every reward returned None"):
        evaluate(tiny_folder, reward=lambda counts: [None] * 6, **options)


def test_a_study_is_decided_by_the_reward_and_its_trials_repeat(options, tmp_path):
    held_out = [{"prompt": f"Tell {i}"} for i in range(8)]
    options = options | {"reward": REWARD, "eval_data": held_out, "max_steps": 3, "quiet": True}
    grid = {"variants": {"dapo": {}, "dr": {"grpo_loss": "dr_grpo"}}, "lrs": [1e-5, 0.03], "seeds": [0]}
    study = compare(**options | grid | {"samples": 1}, output=tmp_path / "study")
    best = study.recommended
    assert study.metric == "reward" and best.scores["reward"] == max(own.scores["reward"] for own in study.variants)
    assert best.lr == min(best.trials, key=lambda trial: trial.choosing_loss[2]).lr
    assert (study.output / "report.html").is_file()
    again = finetune(
        **best.options | {"data": options["data"], "eval_data": held_out}, output=tmp_path / "run", quiet=True
    )
    assert (again.output / "rollouts.jsonl").read_text() == (best.folder / "rollouts.jsonl").read_text()
    assert compare(**options | grid, output=tmp_path / "study", resume=True).recommended.scores == best.scores
