import json
from decimal import Decimal

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lora_ffn.config.data import DataOptions
from lora_ffn.data.prepare import read_conversations
from lora_ffn.data.read.sources import find_sources
from lora_ffn.errors import LoraFfnError
from tests.data.support import assistant, texts, user


@pytest.fixture(params=["dataset", "iterable", "parquet", "saved"])
def answers(request, tmp_path):
    """Reads back a column of answers that was stored in each Arrow container."""

    def read(values, feature=None):
        features = feature and datasets.Features(prompt=datasets.Value("string"), completion=feature)
        table = datasets.Dataset.from_dict({"prompt": ["q"] * len(values), "completion": values}, features)
        if request.param == "parquet":
            table.to_parquet(tmp_path / "a.parquet")
        elif request.param == "saved":
            table.save_to_disk(tmp_path)
        else:
            rows = table if request.param == "dataset" else table.to_iterable_dataset()
            return [row.messages[1]["content"] for row in read_conversations(DataOptions(), rows)]
        return [answer for _, answer in texts(tmp_path)]

    return read


MOOD = datasets.ClassLabel(names=["calm", "cross"])


@pytest.mark.parametrize(
    ("values", "feature", "expected"),
    [
        ([1, 0], MOOD, ["cross", "calm"]),
        ([[1, 0]], datasets.List(MOOD), ['["cross", "calm"]']),
        ([{"mood": 1}], {"mood": MOOD}, ['{"mood": "cross"}']),
        ([{"n": 1}, {"n": 2.5, "unit": None}], datasets.Json(), ['{"n": 1}', '{"n": 2.5, "unit": null}']),
        ([[{"n": 1, "unit": None}]], None, ['[{"n": 1, "unit": null}]']),
        ([0.1], datasets.Value("float32"), ["0.1"]),
    ],
)
def test_values_are_read_as_written(answers, values, feature, expected):
    assert answers(values, feature) == expected


@pytest.mark.parametrize(
    ("values", "feature", "message"),
    [
        ([0, -1], MOOD, r'row 2: "completion" has no label \(-1\)'),
        ([{"n": 1}, {"n": 2.5, "unit": "kg"}], None, r'row 1: "completion" has a null for "unit".*JSON strings'),
        ([[{"a": "x"}, {"b": "y"}]], None, r'has a null for "b".*JSON strings'),
    ],
)
def test_a_value_that_arrow_has_lost_is_refused(answers, values, feature, message):
    with pytest.raises(LoraFfnError, match=message):
        answers(values, feature)


@pytest.mark.parametrize(
    ("rows", "path"),
    [
        ([{"prompt": "q", "completion": 1}, {"prompt": "q", "completion": 2.5}], "completion"),
        ([{"prompt": "q", "completion": {"n": 1}}, {"prompt": "q", "completion": {"n": 2.5}}], "completion"),
        (
            [{"messages": [user("q"), assistant("", tool_calls=[{"name": "f", "arguments": {"n": 2.5}}])]}],
            "messages.tool_calls.arguments",
        ),
        ([{"messages": [user("q"), assistant("a", weight=1.0)], "score": 0.5}], None),
    ],
)
def test_a_notice_names_the_trained_values_that_arrow_may_have_changed(rows, path):
    (source,) = find_sources(DataOptions(), datasets.Dataset.from_list(rows))
    assert (source.notice and source.notice.split('"')[1]) == path


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (pa.array(["é"], pa.large_string()), "é"),
        (pa.array(["é"], pa.string_view()), "é"),
        (pa.array(["é"]).dictionary_encode(), "é"),
        (pa.array(["é".encode()]), "é"),
        (pa.array([Decimal("0.00000010")]), "0.00000010"),
        (pa.array([[Decimal("1.50")]]), "[1.50]"),
        (pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int8())), '{"a": 1}'),
        (pa.array(['{"a": 1.50}'], pa.json_()), '{"a": 1.50}'),
    ],
)
def test_parquet_types_give_their_text(tmp_path, column, expected):
    pq.write_table(pa.table({"prompt": ["q"], "completion": column}), path := tmp_path / "A.PARQUET")
    assert texts(path) == [["q", expected]]


def test_the_index_that_pandas_adds_is_no_column(tmp_path):
    pd.DataFrame({"text": ["a", "b", "c"]}, index=[7, 2, 3]).to_parquet(path := tmp_path / "a.parquet.gzip")
    (source,) = find_sources(DataOptions(data=path))
    assert json.dumps([row for _, row in source.rows()]) == '[{"text": "a"}, {"text": "b"}, {"text": "c"}]'
