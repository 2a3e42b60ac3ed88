import json

import numpy as np
import pytest

from lora_ffn.config.data import DataOptions
from lora_ffn.data.prepare import read_conversations
from lora_ffn.errors import LoraFfnError
from tests.data.support import assistant, conversations, prepared, system, texts, user
from tests.tiny import CHATML

PAIR = [user("q"), assistant("a")]
FUNCTION = {"name": "f", "description": "d", "parameters": {"type": "object", "properties": {}}}
CALL = {"type": "function", "function": {"name": "f", "arguments": {"city": "Århus"}}}


@pytest.mark.parametrize(
    "row",
    [
        {"messages": PAIR, "id": 3},
        {"messages": json.dumps(PAIR)},
        {"messages": [user([{"type": "text", "text": "q"}]), assistant([{"type": "text", "text": "a"}], weight=1)]},
        {"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}], "system": "", "tools": ""},
        {"instruction": "q", "input": "", "output": "a", "history": [], "text": "Below is an instruction"},
        {"instruction": "q", "input": None, "output": "a", "system": None, "messages": None},
        {"instruction": "q", "input": float("nan"), "output": "a"},
        {"prompt": "q", "completion": "a"},
        {"prompt": PAIR[:1], "completion": PAIR[1:]},
        {"prompt": json.dumps(PAIR[:1]), "completion": json.dumps(PAIR[1:], indent=2)},
        {"messages": PAIR[:1], "response": "a"},
        {"messages": PAIR, "answer": "a label"},
        {"instruction": "", "input": "q", "output": "a"},
        {"Question ": "q", "ANSWER": "a"},
        {"input": "q", "output": "a"},
        {"问题": "q", "答案": "a"},
    ],
)
def test_the_usual_shapes_need_no_options(row):
    assert conversations([row])[0].messages == PAIR


def test_alpaca_keeps_its_input_system_and_history():
    row = {"instruction": "q", "input": "i", "output": "a", "system": "s", "history": [["q0", "a0"]]}
    expected = [system("s"), user("q0"), assistant("a0"), user("q\n\ni"), assistant("a")]
    assert conversations([row], system="other")[0].messages == expected


def test_a_row_does_not_depend_on_the_others():
    rows = [
        {"instruction": "q", "input": None, "output": 1},
        {"instruction": "q", "input": "i", "output": "x"},
        {"messages": PAIR},
        {"text": "t"},
    ]
    alone = [conversations([row])[0] for row in rows]
    assert conversations(rows) == alone == conversations(rows[::-1])[::-1]


def test_tools_and_arguments_may_be_json_strings():
    tools = [{"type": "function", "function": FUNCTION}]
    messages = [user("q"), assistant("", tool_calls=[CALL]), {"role": "tool", "content": "r"}, assistant("a")]
    as_string = {"function": {"name": "f", "arguments": '{"city":"\\u00c5rhus"}'}}
    turns = {"human": "q", "function_call": json.dumps(CALL["function"]), "observation": "r", "gpt": "a"}
    rows = [
        {"tools": tools, "messages": messages},
        {"tools": json.dumps(tools), "messages": [user("q"), assistant(None, tool_calls=[as_string]), *messages[2:]]},
        {"tools": json.dumps([FUNCTION]), "conversations": [{"from": k, "value": v} for k, v in turns.items()]},
    ]
    assert [(row.messages, row.tools) for row in conversations(rows)] == [(messages, tools)] * 3


def test_replies_inside_a_prompt_are_context():
    assert conversations([{"prompt": [*PAIR, user("r")], "completion": [assistant("b")]}])[0].learned_turns == [3]
    assert conversations([{"messages": [*PAIR, user("r")], "response": "b"}])[0].learned_turns == [3]


@pytest.mark.parametrize("text", ['[{"from": "Oslo", "value": 1}]', f"{json.dumps(PAIR)} Sum this up.", "[{x}]"])
def test_text_that_only_resembles_messages_stays_text(text):
    assert texts([{"prompt": text, "completion": text}]) == [[text, text]]


def test_a_greeting_may_follow_a_system_prompt_from_anywhere():
    chat = [assistant("hello"), *PAIR]
    rows = [{"messages": [system("s"), *chat]}, {"messages": chat}]
    assert [row.learned_turns for row in conversations(rows, system="s")] == [[1, 3]] * 2


def test_any_table_works_with_named_columns():
    row = {"Text": "hi {x}", "target language": "Dutch", "out": "hoi"}
    assert texts([row], prompt_column="text", completion_column="out") == [["hi {x}", "hoi"]]
    template = "{{{Text}}} into {target language}"
    assert texts([row], prompt_template=template, completion_column="out") == [["{hi {x}} into Dutch", "hoi"]]
    assert conversations([row], text_column="out")[0].text == "hoi"
    assert texts([{"dialog": json.dumps(PAIR)}], completion_column="dialog") == [["q", "a"]]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "q", "chosen": "a", "rejected": "b"},
        {"prompt": "q", "chosen": PAIR, "rejected": PAIR, "messages": PAIR},
        {"conversations": [{"from": "human", "value": "q"}], "chosen": {"from": "gpt", "value": "a"}, "rejected": {}},
    ],
)
def test_preference_data_is_refused_unless_a_column_is_picked(row):
    with pytest.raises(LoraFfnError, match=r"preference data.*--completion-column chosen"):
        conversations([row])
    assert conversations([row], completion_column="chosen")[0].messages == PAIR


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ({"text": "q", "category": "a"}, {}, '"text", "category". Pass --prompt-column'),
        ({"mr": "q", "ref": "a"}, {}, '"mr", "ref". Pass --prompt-column'),
        ({"problem": "q", "solution": "s", "answer": "a"}, {}, '"answer" or "solution"'),
        ({"question": "q", "choices": ["x", "y"], "answer": 0}, {}, '"choices" looks like a part of the prompt'),
        ({"question": "q", "answer": "a"}, {"prompt_column": "qestion"}, 'Did you mean "question"'),
        ({"question": "q", "answer": None, "text": "t"}, {}, '"answer" is empty'),
        ({"prompt": "q", "completion": "a", "label": False}, {}, "preference data"),
        ({"messages": [{"role": "narrator", "content": "x"}, *PAIR]}, {}, 'unknown role "narrator"'),
        ({"messages": [user([{"type": "image_url", "image_url": {}}]), assistant("a")]}, {}, 'type "image_url"'),
        ({"messages": [user([{"type": "input_audio"}]), assistant("a")]}, {}, 'type "input_audio"'),
        ({"messages": PAIR, "images": ["a.png"]}, {}, '"images" holds images'),
        ({"messages": [user("q"), assistant(" ")]}, {}, r"messages\[1\].*empty"),
        ({"messages": [user("q"), assistant("a", weight=0)]}, {}, "no assistant reply"),
        ({"messages": [user("q"), assistant("a", weight=0.5)]}, {}, "weight. must be 1"),
        ({"messages": [assistant("a")]}, {}, "reply to no question"),
        ({"prompt": [{"role": "caller", "content": "x"}, *PAIR], "completion": "a"}, {}, 'unknown role "caller"'),
        ({"prompt": repr(PAIR[:1]), "completion": repr(PAIR[1:])}, {}, "not valid JSON"),
        ({"messages": np.array(PAIR)}, {}, "not of type ndarray"),
        ({"user": "alice", "input": "q", "output": "a"}, {}, "name of its author"),
        ({"instruction": "", "input": "", "output": "a"}, {}, '"instruction" is empty'),
        ({"input": "", "output": "a"}, {}, '"input" is empty'),
        ({"messages": PAIR * 1001}, {}, "the limit is 2,000"),
    ],
)
def test_a_row_that_cannot_be_trained_as_written_is_refused(row, options, message):
    with pytest.raises(LoraFfnError, match=f"row 1: .*{message}"):
        conversations([row], **options)


def test_a_chat_too_costly_to_render_is_refused():
    chat = [user("q" * 4_000_000), assistant("a"), *PAIR * 70]
    rewriting = "{{ messages | selectattr('role', 'eq', 'user') | list | length }}" + CHATML  # each reply's own context
    with pytest.raises(LoraFfnError, match="over 250,000,000 characters"):
        prepared([{"messages": chat}], context_length=None, chat_template=rewriting)


def test_prompts_alone_are_enough_for_generation():
    rows = [{"question": "q"}, {"messages": [user("q")]}, {"text": "q"}]
    read = read_conversations(DataOptions(system="s"), rows, need_replies=False)
    assert [row.messages for row in read] == [[system("s"), user("q")]] * 3
