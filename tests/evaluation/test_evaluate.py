import csv
import io
import json
from unittest.mock import Mock

import pytest
import torch
from peft import PeftModel

from lora_ffn import LoraFfnError
from lora_ffn.cli import main
from lora_ffn.engine.select import open_engine
from lora_ffn.evaluation.evaluate import evaluate
from lora_ffn.generation.generate import generate
from lora_ffn.loading import target as loading
from lora_ffn.loading.target import load
from lora_ffn.runs.record import read_run
from tests.tiny import randomize_adapters, tiny_model, tiny_tokenizer


@torch.no_grad()
def stock_loss(model, rows):
    tokenizer, total, count = tiny_tokenizer(), 0, 0
    for row in rows:
        messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": row["q"]}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        reply = tokenizer(row["a"] + "<|im_end|>")["input_ids"]
        output = model(input_ids=torch.tensor([prompt + reply]), labels=torch.tensor([[-100] * len(prompt) + reply]))
        total, count = total + output.loss.item() * len(reply), count + len(reply)
    return total / count


def test_base_and_tuned_losses_equal_the_stock_models(run, rows):
    result = evaluate(run, data=rows[:5], dtype="float32")
    tuned = PeftModel.from_pretrained(tiny_model(), run)
    assert result.totals["loss"] == pytest.approx(stock_loss(tuned, rows[:5]), rel=1e-4)
    assert result.base.totals["loss"] == pytest.approx(stock_loss(tiny_model(), rows[:5]), rel=1e-4)
    assert evaluate(run, data=rows[:5], base=False).base is None


def test_a_run_and_its_base_share_one_engine(run, rows, monkeypatch):
    opened = Mock(wraps=open_engine)
    monkeypatch.setattr("lora_ffn.evaluation.score.open_engine", opened)
    result = evaluate(run, data=rows[:2], metrics=["loss"])
    assert opened.call_count == 1 and result.totals["loss"] != result.base.totals["loss"]


def test_without_data_a_run_is_scored_on_its_held_out_rows(run, capsys):
    main(["eval", str(run), "--metrics", "loss", "exact_match", "--dtype", "float32", "--json"])
    summary, results = json.loads(capsys.readouterr().out), read_run(run).results
    assert summary["loss"] == pytest.approx(results["eval_loss"], rel=1e-4)
    assert summary["base"]["loss"] == pytest.approx(results["eval_loss_before"], rel=1e-4)
    assert (summary["exact_match"], summary["base"]["exact_match"]) == (1, 0)
    assert summary["change"]["intervals"]["loss"][1] < 0
    with pytest.raises(LoraFfnError, match="Pass --data"):
        evaluate(run, system="Another.")


def test_the_table_and_the_predictions(run, tmp_path, capsys):
    data = tmp_path / "test.jsonl"
    data.write_text('{"q": "cat 1", "a": "mew"}\n{"q": "=1+1", "a": "@x"}\n')
    command = ["eval", str(run), "--data", str(data), "--metrics", "loss", "exact_match", "bleu", "chrf"]
    main([*command, "--predictions", str(tmp_path / "p.csv")])
    table = capsys.readouterr().out
    assert all(word in table for word in ("base", "tuned", "perplexity", "50.0%", "2 rows"))
    with open(tmp_path / "p.csv", encoding="utf-8-sig", newline="") as file:
        first, second = csv.DictReader(file)
    assert (first["prediction"], first["exact_match"], first["base_exact_match"]) == ("mew", "1.0", "0.0")
    assert (second["prompt"], second["references"]) == ("'=1+1", "'@x")


def test_a_run_scores_data_in_another_shape(run):
    chat = [{"messages": [{"role": "user", "content": "cat 1"}, {"role": "assistant", "content": "mew"}]}]
    assert evaluate(run, data=chat, metrics="exact_match", base=False).totals == {"exact_match": 1}
    assert generate(run, data=[{"prompt": "cat 1"}])[0].completion == "mew"


def test_a_loaded_model_is_left_as_it_was(run, rows):
    model = tiny_model()
    before = str(model)

    def length(prediction, references):
        return len(prediction)

    assert evaluate(run, model=model, data=rows[:2], metrics=length, base=False).totals == {"length": 3.5}
    assert str(model) == before
    loaded = load(run)
    assert evaluate(model=loaded, data=rows[:2], metrics="exact_match").totals == {"exact_match": 1}
    assert generate(loaded, "DOG 1")[0].completion == "woof"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metrics": ["blue"]}, 'Did you mean "bleu"'),
        ({"metrics": ["exact_match"], "extract": "("}, "not a regular expression"),
        ({"extract": "a"}, "Add exact_match"),
        ({"metrics": ["missing.py:f"]}, "--metrics: there is no file missing.py"),
        ({"metrics": ["bleu"], "predictions": "p.txt"}, ".jsonl or .csv"),
        ({"metrics": ["bleu"], "predictions": "rows.csv"}, "--overwrite"),
        (
            {"metrics": ["bleu"], "predictions": "rows.csv", "data": "rows.csv", "overwrite": True},
            "would destroy --data",
        ),
        ({"data": "missing.csv"}, "missing.csv"),
        ({"data": [{"text": "A story."}], "metrics": ["bleu"]}, "Plain text has no replies"),
    ],
)
def test_bad_input_is_refused_before_the_weights_load(run, options, message, monkeypatch):
    monkeypatch.chdir(run.parent)
    monkeypatch.delattr(loading, "load_base_model")
    with pytest.raises(LoraFfnError, match=message):
        evaluate(run, **options)


def test_generate_answers_a_file_in_order(run, tmp_path, capsys):
    (tmp_path / "in.csv").write_text("q\nDOG 1\ncat 2\nDOG 1\n")
    main(["generate", str(run), "--data", str(tmp_path / "in.csv"), "--json", "--output", str(tmp_path / "out.jsonl")])
    lines = capsys.readouterr().out
    assert [json.loads(line)["completion"] for line in lines.splitlines()] == ["woof", "mew", "woof"]
    assert (tmp_path / "out.jsonl").read_text() == lines
    main(["generate", str(run), "--prompt", "cat 5", "--max-new-tokens", "2"])
    printed = capsys.readouterr()
    assert printed.out == "me\n"
    assert "cut off" in printed.err


def test_chat_streams_and_keeps_the_history_until_it_is_cleared(run, monkeypatch, capsys):
    from lora_ffn.data.chat.format import ChatFormat

    seen, prompt_ids = [], ChatFormat.prompt_ids
    monkeypatch.setattr(ChatFormat, "prompt_ids", lambda self, turns: seen.append(turns) or prompt_ids(self, turns))
    monkeypatch.setattr("sys.stdin", io.StringIO("cat 1\nagain\n/clear\nDOG 2\n/exit\nunread\n"))
    main(["chat", str(run), "--max-new-tokens", "8"])
    lines = capsys.readouterr().out.splitlines()
    assert (lines[0], lines[-1]) == ("mew", "woof")
    assert [[turn["content"] for turn in turns] for turns in seen] == [["cat 1"], ["cat 1", "mew", "again"], ["DOG 2"]]


def test_a_run_trained_on_nf4_is_scored_on_nf4(tiny_folder, rows, tmp_path):
    from lora_ffn import finetune

    data = [{"prompt": row["q"], "completion": row["a"]} for row in rows[:4]]
    options = {"quantize": "nf4", "dtype": "float32", "max_steps": 1, "samples": 0, "quiet": True}
    trained = finetune(model=tiny_folder, data=data, eval_data=data, output=tmp_path, **options)
    result = evaluate(tmp_path, data=data, metrics=["loss", "chrf"], dtype="float32")
    assert result.totals["loss"] == pytest.approx(trained.eval_loss, rel=1e-4)
    assert result.base.totals["loss"] == pytest.approx(trained.eval_loss_before, rel=1e-4)


def test_a_bare_model_is_scored_by_the_fast_engine_and_stays_trainable(rows):
    model, options = tiny_model(), {"prompt_column": "q", "completion_column": "a", "system": "Be brief."}
    result = evaluate(model=model, tokenizer=tiny_tokenizer(), data=rows[:3], engine="fast", **options)
    assert result.totals["loss"] == pytest.approx(stock_loss(model, rows[:3]), rel=1e-4)
    assert result.base is None
    assert all(parameter.requires_grad for parameter in model.parameters())


def test_a_run_is_scored_with_its_own_template(run, rows):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = tokenizer.chat_template.replace("\n", ": ")
    result = evaluate(run, model=tiny_model(), tokenizer=tokenizer, data=rows[:2], base=False)
    assert result.totals == evaluate(run, data=rows[:2], base=False, dtype="float32").totals


def test_a_run_is_never_scored_with_another_adapter(run, rows):
    loaded = load(run)
    assert generate(run, "DOG 1", model=loaded)[0].completion == "woof"
    randomize_adapters(loaded.model)
    with pytest.raises(LoraFfnError, match="another adapter"):
        evaluate(run, model=loaded, data=rows[:2])


@pytest.mark.parametrize("trainable", [False, True])
def test_a_peft_model_is_left_as_it_was(run, rows, trainable):
    model = PeftModel.from_pretrained(tiny_model(), run, is_trainable=trainable).train()
    before = [parameter.requires_grad for parameter in model.parameters()]
    evaluate(run, model=model, data=rows[:2], metrics=["loss", "exact_match"])
    assert [parameter.requires_grad for parameter in model.parameters()] == before
    assert all(module.training for module in model.modules())


@pytest.mark.parametrize("setting", [torch.inference_mode, lambda: torch.autocast("cpu", torch.bfloat16)])
def test_the_callers_autocast_and_inference_mode_change_nothing(run, rows, setting):
    options = {"data": rows[:2], "metrics": ["loss", "exact_match"], "engine": "fast", "dtype": "float32"}
    with setting():
        inside = evaluate(run, **options)
    assert inside.summary() == evaluate(run, **options).summary()
