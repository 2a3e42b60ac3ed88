from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lora_ffn import LoraFfnError, tokenize
from tests.tiny import tiny_tokenizer

TOKENIZER = tiny_tokenizer()


def table(reply, count, topic=None):
    return [{"prompt": f"{topic or reply} {i}", "completion": reply} for i in range(count)]


def texts(corpus):
    return [tuple(m["content"] for m in corpus.conversation(row).messages) for row in range(len(corpus))]


@given(st.lists(st.tuples(st.integers(5, 30), st.floats(0.2, 5), st.sampled_from("xy")), min_size=2, max_size=3))
def test_shares_follow_the_weights_and_no_row_is_lost_or_leaked(sources):
    tables = [table(str(number), size, topic) for number, (size, _, topic) in enumerate(sources, 1)]
    weights = [weight for _, weight, _ in sources]
    data = tokenize(tables, TOKENIZER, data_weights=weights)
    train, held_out = Counter(texts(data.train)), texts(data.held_out)
    assert sorted([*train, *held_out]) == sorted(tuple(row.values()) for rows in tables for row in rows)
    assert not {prompt for prompt, _ in train} & {prompt for prompt, _ in held_out}
    fewest = []
    for number, weight in enumerate(weights, 1):
        repeats = [count for (_, reply), count in train.items() if reply == str(number)]
        assert sum(repeats) == pytest.approx(train.total() * weight / sum(weights), abs=1.5)
        assert max(repeats) - min(repeats) <= 1
        assert {held_out[row][1] for row in data.held_out.by_source()[number]} == {str(number)}
        fewest.append(max(repeats))
    assert min(fewest) == 1


def test_a_folder_is_one_source_and_rows_that_are_left_out_move_no_boundary(tmp_path):
    (tmp_path / "many").mkdir()
    (tmp_path / "many/1.csv").write_text("prompt,completion\n1,a\n2,\n3,a\n")
    (tmp_path / "many/2.csv").write_text("prompt,completion\n4,a\n5,a\n")
    (tmp_path / "few.csv").write_text("question,answer\n6,b\n")
    names = [tmp_path / "many", tmp_path / "few.csv"]
    data = tokenize(names, TOKENIZER, data_weights=[2, 1], eval_fraction=0, skip_invalid=True)
    assert "".join(reply for _, reply in texts(data.train)) == "abaaba"
    assert data.mixture()[1] == f"{names[1]}: 1 row, 2 times an epoch, 33% of the rows and 33% of the learned tokens"


def test_heavy_repetition_and_a_source_without_held_out_rows_are_named():
    notices = tokenize([table("a", 30), table("b", 2)], TOKENIZER, data_weights=[1, 1]).notices
    assert notices == [
        "table 2 of the data has too few different prompts to hold any out.",
        "Each row of table 2 of the data comes about 13 times an epoch, and may be learned by heart.",
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data_weights": [1]}, "1 value for 2 sources"),
        ({"data_weights": [1, 0]}, "greater than 0"),
        ({"data_weights": [1, 1e-300]}, "more than 50,000,000 rows"),
        ({"data_weights": [1, 1], "max_length": 26}, "table 2 of the data has no row"),
        ({"data_weights": [1, 1], "eval_data": [table("c", 1)] * 3}, "one for each"),
    ],
)
def test_weights_that_cannot_be_met_are_refused(options, message):
    with pytest.raises(LoraFfnError, match=message):
        tokenize([table("a", 9), table("long", 9)], TOKENIZER, **options)
