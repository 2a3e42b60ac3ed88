"""Fields of JSON, labels, and the choice between them."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from lora_ffn import evaluate
from lora_ffn.evaluation import score as scoring
from lora_ffn.evaluation.fields import MOST_FIELDS, score_fields
from lora_ffn.evaluation.labels import Confusion, Label, are_labels, label_accuracy
from tests.tiny import tiny_model, tiny_tokenizer

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text("ab.", max_size=2), inner, max_size=3),
    max_leaves=6,
)


def totals(*pairs):
    measured = score_fields([reply for reply, *_ in pairs], [choices for _, *choices in pairs], range(len(pairs)))
    return {name: tally.value for name, tally in measured.tallies.items()}


@pytest.fixture
def judged(monkeypatch):
    """Evaluates a model that gives each row's third value as its reply."""
    tokenizer = tiny_tokenizer()

    def run(rows, **options):
        replies = {prompt: tokenizer(reply)["input_ids"] for prompt, _, reply in rows}
        monkeypatch.setattr(
            scoring,
            "complete",
            lambda _, prompts, *__, **___: [replies[tokenizer.decode(p).split("\n")[1][:-10]] for p in prompts],
        )
        data = [{"prompt": prompt, "completion": answer} for prompt, answer, _ in rows]
        return evaluate(model=tiny_model(), tokenizer=tokenizer, data=data, engine="plain", **options)

    return run


def test_a_field_counts_where_either_side_has_it():
    assert totals(
        ('{"b": {"c": 2.0}, "a": 1}', '{"a": 1, "b": {"c": 2}}'),
        ('{"a": 1, "rare": "made up"}', '{"a": 1}'),
        ('{"a": true}', '{"a": 1, "rare": "x"}'),
        ('{"a": 1, "rare": "x"', '{"a": 1, "rare": "x"}'),
        ('{"a": 2, "rare": "y"}', '{"a": 1}', '{"a": 2, "rare": "y"}'),
        ("{}", "no JSON here"),
    ) == pytest.approx(
        {
            "json_valid": 4 / 5,
            "json_match": 2 / 5,
            "field_accuracy": (1 + 0.5 + 0 + 0 + 1) / 5,
            "field/a": 3 / 5,
            "field/b.c": 1,
            "field/rare": 1 / 4,
        }
    )


@pytest.mark.parametrize(
    ("reply", "reference", "valid"),
    [
        ('```json\n{"a": 1}\n```', '{"a": 1}', 0),
        ('```json\n{"a": 1}\n```', '```\n{"a": 1}\n```', 1),
        ('{"a": NaN}', '{"a": 1}', 0),
        ('Sure: {"a": 1}', '{"a": 1}', 0),
        ("7", "[7]", 0),
        ("[" * 100_000, "[7]", 0),
    ],
    ids=lambda value: str(value)[:12],
)
def test_valid_is_what_a_program_could_parse(reply, reference, valid):
    assert totals((reply, reference))["json_valid"] == valid


@given(st.lists(st.dictionaries(st.text("ab.", max_size=3), VALUES, max_size=3), min_size=2, max_size=2))
def test_replies_match_exactly_when_their_values_are_equal(values):
    first, second = (json.dumps(value, sort_keys=True) for value in values)
    assert totals((json.dumps(values[0], indent=1), first))["json_match"] == 1
    assert totals((first, second))["json_match"] == (first == second)


def test_keys_that_are_data_get_few_figures():
    rows = [(json.dumps({f"word {i}": 1}),) * 2 for i in range(3 * MOST_FIELDS)]
    assert sum(name.startswith("field/") for name in totals(*rows)) == MOST_FIELDS


def test_a_rare_fields_interval_rests_on_its_own_rows():
    texts = ['{"a": 1}'] * 96 + ['{"a": 1, "rare": 1}'] * 4
    rare = score_fields(texts, [[text] for text in texts], range(100)).tallies["field/rare"]
    assert rare.interval() == pytest.approx(tuple(stats.binomtest(4, 4).proportion_ci(method="wilson")))


def test_json_answers_are_scored_by_field_unasked(judged):
    rows = [
        (f"q{i}", {"n": i, "\x1b[2Jcity": "Oslo"}, json.dumps({"n": i, "\x1b[2Jcity": "Oslo"[i // 3 :]}))
        for i in range(4)
    ]
    result = judged(rows)
    assert (result.totals["field/n"], result.totals["field/\x1b[2Jcity"], result.totals["json_valid"]) == (1, 0.75, 1)
    (worst,) = result.summary()["worst"]
    assert worst["prompt"] == "q3" and worst["loss"] == result.scores.losses[3].loss
    assert r"wrong: \x1b[2Jcity" in str(result) and "\x1b" not in str(result)
    assert list(judged(rows, metrics="loss").totals) == ["loss", "perplexity"]
    assert "field/n" in judged(rows, metrics="chrf").totals


def test_labels_get_their_accuracies_and_confusions_unasked(judged):
    answers = [("spam", "spam"), ("spam", "ham"), ("spam", "ham"), ("spam", "spam"), ("ham", "ham"), ("odd", "?")]
    result = judged([(f"q{i}", *pair) for i, pair in enumerate(answers)])
    assert list(result.scores.labels.items()) == [("odd", Label(1, 0)), ("spam", Label(4, 0.5)), ("ham", Label(1, 1))]
    assert result.scores.confusions == [Confusion("spam", "ham", 2), Confusion("odd", "?", 1)]
    assert (result.totals["exact_match"], result.totals["label_accuracy"]) == (0.5, 0.5)
    assert "2  spam → ham" in str(result)
    assert json.loads(json.dumps(result.summary()))["labels"]["spam"] == {"rows": 4, "accuracy": 0.5}


def test_free_text_gets_the_loss_and_its_worst_rows(judged):
    result = judged([(f"q{i}", f"Sentence {i}.", "") for i in range(5)], worst=2)
    assert list(result.totals) == ["loss", "perplexity"]
    assert [row["loss"] for row in result.summary()["worst"]] == sorted(row.loss for row in result.scores.losses)[:2:-1]


def test_a_hundred_rows_of_many_labels_are_still_labels():
    assert are_labels([f"label_{i}" for i in np.random.default_rng(0).integers(77, size=100)])
    assert not are_labels([f"Reply {i}" for i in range(100)] + ["Sorry."] * 20)


def test_the_interval_of_label_accuracy_covers_the_truth():
    generator, expected = np.random.default_rng(0), ["common"] * 200 + ["rare"] * 30
    chances, covered = np.array([0.9] * 200 + [0.5] * 30), 0
    for _ in range(100):
        texts = np.where(generator.random(230) < chances, expected, "wrong").tolist()
        low, high = label_accuracy(texts, expected, range(230)).interval()
        covered += low < 0.7 < high and high - low < 0.3
    assert covered >= 90
