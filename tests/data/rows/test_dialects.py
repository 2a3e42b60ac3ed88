import csv
import gzip
import json

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import Dataset
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from lora_ffn.config.data import DataOptions
from lora_ffn.data.chat.format import ChatFormat
from lora_ffn.data.prepare import read_conversations
from tests.data.rows.dialects import DIALECTS, FUNCTION, Chat, Exchange, dumps, openai
from tests.data.support import write_jsonl
from tests.data.templates import tokenizer_for

TOKENIZER = tokenizer_for("qwen3")
FORMAT = ChatFormat(TOKENIZER)
TEXT = st.text('ab 7,;"\\é中🙂\n{[', max_size=8).map(lambda text: f"w{text}.")
CALLS = st.lists(st.tuples(*(st.fixed_dictionaries({key: TEXT}) for key in ("city", "sky"))), max_size=2).map(tuple)
EXCHANGES = st.builds(Exchange, TEXT, TEXT, st.just("") | TEXT, st.just("") | TEXT, CALLS)
CHATS = st.builds(Chat, st.just("") | TEXT, st.lists(EXCHANGES, min_size=1, max_size=3).map(tuple))
EVERYTHING = Chat("Be brief.", (Exchange("q.", "a.", "r.", "l.", (({"city": "Å"}, {"sky": "blue"}),) * 2),) * 2)


def containers(rows, folder):
    """The rows as each kind of file, and in memory."""
    header = list(rows[0])
    cells = [[v if v is None or isinstance(v, str) else dumps(v) for v in row.values()] for row in rows]
    yield write_jsonl(folder / "rows.jsonl", rows)
    (folder / "rows.json").write_text(json.dumps(rows, indent=1))
    (folder / "rows.jsonl.gz").write_bytes(gzip.compress((folder / "rows.jsonl").read_bytes()))
    with open(folder / "rows.csv", "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *cells])
    book = openpyxl.Workbook()
    for line in [header, *cells]:
        book.active.append(line)
    book.save(folder / "rows.xlsx")
    pq.write_table(pa.Table.from_pylist(rows), folder / "rows.parquet")
    yield from (folder / f"rows.{kind}" for kind in ("json", "jsonl.gz", "csv", "xlsx", "parquet"))
    yield Dataset(pa.Table.from_pylist(rows))
    yield rows


def examples(source):
    rows, data = (source, []) if isinstance(source, list | Dataset) else (None, [str(source)])
    return [FORMAT.encode(row) for row in read_conversations(DataOptions(data=data), rows)]


@pytest.mark.parametrize("write", DIALECTS, ids=lambda write: write.__name__)
@settings(max_examples=2, phases=[Phase.generate])
@given(chats=st.lists(CHATS, min_size=3, max_size=3, unique_by=repr))
def test_every_dialect_in_every_container_gives_the_same_tokens(write, tmp_path_factory, chats):
    chats = [chat.without(**DIALECTS[write]) for chat in (*chats, EVERYTHING)]
    expected = examples([openai(chat) for chat in chats])
    for source in containers([write(chat) for chat in chats], tmp_path_factory.mktemp("rows")):
        assert examples(source) == expected, source


def test_the_tokens_that_all_dialects_share_are_the_templates_own():
    chat = Chat("Be brief.", EVERYTHING.exchanges[:1])
    call = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Å"}}}
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "q."},
        {"role": "assistant", "content": "l.", "tool_calls": [call] * 2},
        *[{"role": "tool", "content": '{"sky": "blue"}'}] * 2,
        {"role": "assistant", "content": "a.", "reasoning_content": "r."},
    ]
    text = TOKENIZER.apply_chat_template(messages, [{"type": "function", "function": FUNCTION}], tokenize=False)
    assert TOKENIZER.decode(examples([openai(chat)])[0][-1].input_ids) == text.removesuffix("\n")
