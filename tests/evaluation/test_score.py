import csv
from pathlib import Path

import numpy as np
import pytest
import sacrebleu
import trl
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from lora_ffn import LoraFfnError
from lora_ffn.evaluation.metrics import estimate, overlap
from lora_ffn.generation.answers import written_calls
from lora_ffn.outputs.spreadsheet import write_csv


def pairs(*items):
    return [{"prompt": prompt, "completion": completion} for prompt, completion in items]


def test_rows_that_share_a_prompt_are_one_prediction_with_all_references(scored):
    rows = pairs(("a", "x"), ("b", "z"), ("a", "y"))
    scores = scored(rows, lambda _: " y\n")
    assert [(p.prompt, p.references) for p in scores.predictions] == [("a", ["x", "y"]), ("b", ["z"])]
    assert scores.totals == {"exact_match": 0.5}
    (only,) = scored(pairs(("a", "x"), ("a", "y"), ("a", "z")), lambda _: "y", limit=1).predictions
    assert sorted(only.references) == ["x", "y", "z"]


def test_a_limit_draws_seeded_random_rows(scored):
    rows = pairs(*((f"q{i}", "early" if i < 50 else "late") for i in range(100)))
    first, again, other = (scored(rows, lambda _: "late", limit=20, seed=seed) for seed in (0, 0, 1))
    assert first.rows == 20
    assert 0.2 < first.totals["exact_match"] < 0.8
    assert first.predictions == again.predictions != other.predictions


@pytest.mark.parametrize(
    ("reference", "reply", "extract", "right"),
    [
        ("2+2\n#### 4", "so #### 5, no,\n#### 4", r"#### (\S+)", 1),
        ("2+2\n#### 4", "2+2\n#### 44", r"#### (\S+)", 0),
        ("4", "Let me work that out at some length: it is 4", r"\d+", 1),
        ("4", "Let me work that out at some length. #### 4", r"#### (\S+)", 1),
        ("none", "nothing", r"\d+", 0),
        ("<think>hmm, well</think>yes", "<think>easy</think>\nyes", None, 1),
        ("yes", "Yes", None, 0),
    ],
)
def test_exact_match(scored, reference, reply, extract, right):
    assert scored(pairs(("q", reference)), lambda _: reply, extract=extract).totals["exact_match"] == right


def test_the_default_length_fits_the_longest_answer_and_cuts_rambling(scored):
    long, short = scored(
        pairs(("qa", "x" * 700), ("qb", "y")), lambda p: "x" * (700 if "qa" in p else 9999)
    ).predictions
    assert (long.scores["exact_match"], long.cut_off, short.cut_off) == (1, False, True)
    assert len(scored(pairs(("q", "label")), lambda _: "x" * 999).predictions[0].text) < 20


def test_each_reply_of_a_chat_is_scored_given_its_true_history(scored):
    turns = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "1234", strict=True)]
    scores = scored([{"messages": turns}], lambda prompt: "4" if "assistant\n2" in prompt else "wrong")
    assert [(p.prompt, p.scores["exact_match"]) for p in scores.predictions] == [("1", 0), ("3", 1)]


@pytest.mark.parametrize(
    ("call", "right"),
    [
        ('{"arguments":{"b":"x","a":1.0},"name":"add"}', 1),
        ('{"name": "add", "arguments": {"a": 2, "b": "x"}}', 0),
        ('{"name": "sub", "arguments": {"a": 1, "b": "x"}}', 0),
        ('{"name": "add", "arguments": {"a": 1, "b": "x"', 0),
    ],
)
def test_tool_calls_are_compared_by_name_and_parsed_arguments(scored, call, right):
    calls = [{"type": "function", "function": {"name": "add", "arguments": '{"a": 1, "b": "x"}'}}]
    rows = [{"messages": [{"role": "user", "content": "q"}, {"role": "assistant", "tool_calls": calls}]}]
    template = str(Path(trl.__file__).parent / "chat_templates" / "qwen2_5.jinja")
    assert scored(rows, lambda _: f"<tool_call>{call}</tool_call>", template=template).totals["exact_match"] == right


@pytest.mark.parametrize(
    "text",
    [
        '{"name": "add", "parameters": {"a": 1, "b": "x"}}',
        '[TOOL_CALLS][{"name": "add", "arguments": "{\\"a\\": 1, \\"b\\": \\"x\\"}"}]',
        '[TOOL_CALLS]add[ARGS]{"a": 1, "b": "x"}',
        ' to=functions.add<|channel|>commentary json<|message|>{"a": 1, "b": "x"}',
        '<｜tool▁call▁begin｜>function<｜tool▁sep｜>add\n```json\n{"a": 1, "b": "x"}\n```',
        "<tool_call>\n<function=add>\n<parameter=a>\n1\n</parameter>\n<parameter=b>\nx\n</parameter>\n</function>",
        "<tool_call>add\n<arg_key>a</arg_key>\n<arg_value>1</arg_value><arg_key>b</arg_key><arg_value>x</arg_value></tool_call>",
    ],
)
def test_common_spellings_of_a_call_are_read(text):
    assert written_calls(text) == [("add", {"a": 1, "b": "x"})]


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        (lambda prediction, references: None, "returned None"),
        (lambda prediction, references: {"a": "high"}, "returned {'a': 'high'}"),
        (lambda prediction, references: {"a": None}, "no figure for any reply"),
        (lambda prediction, references: 1 / 0, r"reply 'a' to 'q': ZeroDivisionError.*test_score.py, line \d+"),
        (lambda completions: 1, r"must take \(prediction, references\)"),
    ],
)
def test_a_faulty_metric_is_named(scored, metric, message):
    with pytest.raises(LoraFfnError, match=message):
        scored(pairs(("q", "a")), lambda _: "a", [metric])


@pytest.mark.parametrize(("name", "stock"), [("bleu", sacrebleu.corpus_bleu), ("chrf", sacrebleu.corpus_chrf)])
def test_overlap_equals_sacrebleu_with_uneven_references(name, stock):
    texts = ["the cat sat on the mat today", "a dog barks at the moon"]
    first, second = ["the cat sat on a mat", "a dog barks at the sun"], ["a cat sat on the mat today", None]
    measured = overlap(name, texts, [[first[0], second[0]], [first[1]]], [0, 1])
    sentence = getattr(sacrebleu, f"sentence_{name}")
    assert measured.rows[name][1] == pytest.approx(sentence(texts[1], [first[1]]).score)
    result = measured.tallies[name]
    assert result.value == pytest.approx(stock(texts, [first, second]).score)
    assert result.values.mean() == pytest.approx(result.value)


def test_intervals_equal_the_textbook_ones():
    before, after = np.random.default_rng(0).normal(size=(2, 30))
    first, second = (estimate([(value, 1) for value in values], range(30)) for values in (before, after))
    assert second.gain_over(first) == pytest.approx(tuple(stats.ttest_rel(after, before).confidence_interval()))
    copies = estimate([(value, 1) for value in before] * 5, list(range(30)) * 5)
    assert copies.interval() == pytest.approx(first.interval()), "rows that share a prompt add no certainty"
    assert estimate([(0, 1)] * 10, range(10), limits=(0, 1)).interval() == pytest.approx(
        (0, 0.2775), abs=1e-4
    )  # Wilson
    assert estimate([(1, 1)], [0]).interval() is None


@given(text=st.text('=+-@ \t\r\n,;"aé1', max_size=6))
def test_csv_cells_are_never_formulas_and_lose_nothing(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "cells.csv"
    write_csv(path, [{"text": text, "number": -1.5}])
    with open(path, encoding="utf-8-sig", newline="") as file:
        (row,) = csv.DictReader(file)
    assert not row["text"].lstrip().startswith(tuple("=+-@"))
    assert (row["text"].removeprefix("'"), row["number"]) == (text, "-1.5")


def test_no_interval_leaves_the_range_of_its_metric():
    loss = estimate([(0.01, 1), (0.02, 1), (3, 1)], range(3), limits=(0, float("inf")))
    tuned, base = (estimate([(x, 1) for x in right], range(3), limits=(0, 1)) for right in ([1, 1, 0], [0, 0, 0]))
    assert loss.interval()[0] == 0 and tuned.gain_over(base)[1] == 1
