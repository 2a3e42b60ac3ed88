import numpy as np
import pandas as pd
import polars as pl
import pytest

from lora_ffn import LoraFfnError, tokenize
from tests.tiny import tiny_tokenizer

ROWS = [{"instruction": "007", "input": None, "output": "NA"}, {"instruction": "b", "input": "é", "output": "1.50"}]
CHATS = [[{"role": "user", "content": text}, {"role": "assistant", "content": text * 2}] for text in "ab"]


def prepared(data):
    return tokenize(data, tiny_tokenizer(), eval_fraction=0)


def replies(data):
    rows = prepared(data).train
    return [rows.conversation(row).answer for row in range(len(rows))]


@pytest.mark.parametrize(
    "frame",
    [pd.DataFrame(ROWS, index=[9, 4]), pd.DataFrame(ROWS).convert_dtypes(), pl.DataFrame(ROWS), [ROWS[:1], ROWS[1:]]],
)
def test_a_frame_gives_the_tokens_of_its_rows(frame):
    assert list(prepared(frame).train) == list(prepared(ROWS).train)


def test_chats_come_as_lists_columns_or_frames(tmp_path):
    frames = [kind({"messages": CHATS}) for kind in (pd.DataFrame, pl.DataFrame)]
    frames[0].to_parquet(tmp_path / "chats.parquet")
    frames.append(pd.read_parquet(tmp_path / "chats.parquet"))  # its lists are NumPy arrays
    for data in (CHATS, *frames, *(frame["messages"] for frame in frames)):
        assert replies(data) == ["aa", "bb"]
    assert replies(CHATS[0]) == ["aa"]


def test_messages_of_several_chats_are_not_joined():
    with pytest.raises(LoraFfnError, match="row 1"):
        prepared([message | {"chat": number} for number, chat in enumerate(CHATS) for message in chat])


def test_pandas_cells_keep_their_own_types_and_keys():
    answers = [{"a": np.int64(1)}, {"b": np.float32(0.1), "a": None}, 7, True, "x"]
    frame = pd.DataFrame({"prompt": list("abcde"), "completion": answers})
    assert replies(frame) == ['{"a": 1}', '{"b": 0.1, "a": null}', "7", "true", "x"]
    floats = pd.DataFrame({"prompt": ["a", "b"], "completion": [1, 2.5]})
    assert '"completion" may not be trained as written' in prepared(floats).notices[0]


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (pd.DataFrame({"prompt": ["a", "b"], "completion": pd.to_datetime(["2024-01-02", None])}), "row 2.*empty"),
        (pd.DataFrame([["a", "b"]], columns=["prompt", "prompt"]), "two columns"),
        (pd.DataFrame(columns=["prompt", "completion"]), "no usable row"),
        (pl.LazyFrame(ROWS), "not a LazyFrame"),
    ],
)
def test_a_frame_that_cannot_be_trained_on_is_refused(frame, message):
    with pytest.raises(LoraFfnError, match=message):
        prepared(frame)
