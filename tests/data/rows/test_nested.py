"""Paths, rows inside rows, transcripts, and what is neither dropped nor guessed."""

import json

import pytest

from lora_ffn.data.example import Example
from lora_ffn.data.rows.nested import has_any_column
from lora_ffn.data.values import InvalidRow, LeftOut
from tests.data.support import assistant, prepared, read_row, system, texts, user, write_jsonl

PAIR = [user("q"), assistant("a")]
CALL = {"type": "function", "function": {"name": "f", "arguments": {"x": "it's"}}}
WRITTEN_CALL = json.dumps(CALL["function"])


def chats(row, **options):
    return [conversation.messages for conversation in read_row(row, **options)]


@pytest.mark.parametrize("store", [lambda value: value, json.dumps])
def test_every_column_option_takes_a_path(store):
    row = {"in": store({"Asked": ["p", "q"]}), "out": store([{"said": "a"}])}
    assert chats(row, prompt_column="in.asked.1", completion_column="out.0.said") == [PAIR]
    assert chats(row, prompt_template="{in.Asked[-1]}", completion_column="out[0].said") == [PAIR]
    assert read_row(row, text_column="out.0.said")[0].text == "a"
    assert chats(row | {"out.0.said": "b"}, prompt_column="in.asked.1", completion_column="out.0.said")[0][
        1
    ] == assistant("b")
    with pytest.raises(InvalidRow, match=r'"out.0" has no "sad".*Its keys are "said"'):
        read_row(row, text_column="out.0.sad")


def test_a_prompt_template_quotes_a_chat_as_text():
    row = {"input": {"messages": PAIR}, "output": "a"}
    assert chats(row, prompt_template="Rate {input}") == [[user(f"Rate {json.dumps(row['input'])}"), assistant("a")]]


def test_a_runs_paths_apply_to_new_data_that_has_their_columns():
    assert has_any_column({"out": [{"said": "a"}]}, ["out.0.said"])
    assert has_any_column({"instances": [{"input": "q", "output": "a"}]}, ["output"])
    assert not has_any_column({"prompt": "q"}, ["out.0.said"])


@pytest.mark.parametrize("options", [{}, {"completion_column": "answers"}, {"completion_column": "answers.text.0"}])
def test_squad_is_the_context_and_the_question_then_the_answer(options):
    row = {"context": "c", "question": "q", "answers": {"text": ["a", "b"], "answer_start": [0, 1]}}
    assert chats(row, **options) == [[user("c\n\nq"), assistant("a")]]


def test_nested_squad_gives_each_question_that_has_an_answer():
    qas = [
        {"question": q, "answers": [{"text": a, "answer_start": 0}] if a else []} for q, a in ("qa", ("r", ""), "sb")
    ]
    rows = read_row({"title": "t", "paragraphs": [{"context": "c", "qas": qas}]})
    assert [row.messages for row in rows] == [[user("c\n\nq"), assistant("a")], [user("c\n\ns"), assistant("b")]]
    assert rows[0].unused == ("title",)
    with pytest.raises(LeftOut, match="unanswered"):
        read_row({"context": "c", "question": "q", "answers": {"text": [], "answer_start": []}})


@pytest.mark.parametrize("column", [None, "instances", "output"])
def test_each_instance_is_an_example(column):
    row = {"instruction": "q", "instances": [{"input": "", "output": "a"}, {"input": "i", "output": "b"}]}
    assert chats(row, completion_column=column) == [PAIR, [user("q\n\ni"), assistant("b")]]


def test_a_tree_gives_its_best_replies_once_each():
    def node(role, text, *replies, **more):
        return {"role": role, "text": text, "replies": list(replies), **more}

    follow_ups = [node("prompter", q, node("assistant", a)) for q, a in ("rb", "sc")]
    best = node("assistant", "a", *follow_ups, node("prompter", "unanswered"), rank=1)
    others = [node("assistant", "worse", rank=2), node("assistant", "spam", rank=0, deleted=True)]
    assert chats({"prompt": node("prompter", "q", *others, best)}) == [
        [*PAIR, user("r"), assistant("b")],
        [user("q"), assistant("a", weight=0), user("s"), assistant("c")],
    ]


def test_a_column_of_calls_beside_tools_is_calls():
    row = {"query": "q", "answers": f"[{WRITTEN_CALL}]", "tools": '[{"name": "f"}]'}
    assert chats(row) == chats(row, completion_column="answers") == [[user("q"), assistant("", tool_calls=[CALL])]]


def test_transcripts_are_turns():
    pair = {"chosen": "\n\nHuman: q\n\nAssistant: a", "rejected": "\n\nHuman: q\n\nAssistant: b"}
    assert chats(pair, completion_column="chosen") == [PAIR]
    call = """<functioncall> {"name": "f", "arguments": '{"x": "it\\'s"}'} <|endoftext|>"""
    chat = f"USER: q\n\n\nASSISTANT: {call}\n\n\nFUNCTION RESPONSE: r\n\n\nASSISTANT: a <|endoftext|>\n\n\n"
    turns = [user("q"), assistant("", tool_calls=[CALL]), {"role": "tool", "content": "r"}, assistant("a")]
    assert chats({"system": "SYSTEM: s", "chat": chat}) == [[system("s"), *turns]]


def test_reasoning_before_a_call_or_in_a_column_is_kept():
    turns = [
        {"from": "human", "value": "q"},
        {"from": "function_call", "value": f"<think>\nr\n</think>\n{WRITTEN_CALL}"},
    ]
    assert chats({"conversations": turns})[0][1] == assistant("", tool_calls=[CALL], reasoning_content="r")
    (row,) = read_row({"question": "q", "reasoning": "r", "answer": "a", "topic": "t"}, completion_column="answer")
    assert (row.messages[1], row.unused) == (assistant("a", reasoning_content="r"), ("topic",))


def test_keys_that_hold_nothing_to_learn_are_named():
    messages = [user("q") | {"timestamp": "5 May at noon"}, assistant("a", rater="kim", audio=None)]
    assert read_row({"id": 1, "note": "", "messages": messages})[0].unused == (
        "id",
        "messages.timestamp",
        "messages.rater",
    )


@pytest.mark.parametrize(
    "answer",
    [
        {"from": "bot", "value": 5},
        [{"text": "Oslo", "label": "city"}],
        [{"text": "Oslo", "type": "city"}],
        {"role": "manager", "name": "Kim"},
        {"type": "file", "size": 3},
        [{"question": "q", "answer": "a"}],
        [CALL["function"]],
    ],
    ids=str,
)
def test_a_json_answer_is_its_text(answer):
    expected = [[user("q"), assistant(json.dumps(answer))]]
    assert (
        chats({"prompt": "q", "completion": answer}) == chats({"messages": [user("q"), assistant(answer)]}) == expected
    )


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "Write a chat.", "completion": json.dumps(PAIR)}, "whole chat, but not the row's prompt"),
        ({"prompt": "q", "completion": {"from": "bot", "value": "5"}}, "a message or a JSON answer"),
        ({"prompt": "q", "completion": [{"text": "a"}]}, "looks like content parts"),
        ({"prompt": "q", "response": {"choices": [{"message": PAIR[1]}]}}, "column response.choices.0.message"),
        ({"question": "q", "answers": ["a", "b"]}, "--completion-column answers.0"),
        ({"messages": [user("q"), assistant("a", scratchpad="Let me see now.")]}, '"scratchpad"'),
        ({"messages": [user("q"), assistant("a", value="b")]}, 'both "content" and "value"'),
        ({"messages": [user("q"), assistant("", tool_calls=[{"name": "f", "kwargs": {"x": 1}}])]}, '"kwargs"'),
        ({"messages": [user([{"text": "q"}, {"inlineData": {"data": "x"}}]), PAIR[1]]}, 'type "inline_data"'),
        ({"messages": [user("q"), assistant([{"type": "text", "text": "a"}, {"type": "new"}])]}, 'type "new"'),
        ({"messages": [user("q"), assistant([{"type": "mcp_tool_use", "name": "f"}])]}, "unknown form"),
        ({"messages": [user("q"), assistant([{"text": "a", "id": 1}])]}, "unknown form"),
        ({"prompt": "q", "completion": [{"type": "text", "name": "city", "value": "Oslo"}]}, "parts or a JSON answer"),
        ({"messages": [user("q"), assistant({"text": "a"})]}, "unknown form"),
        ({"input_ids": [1, 2, 3], "labels": [-100, 3, -100]}, "shifted"),
        ({"input_ids": [1, 2, 3], "labels": [-100, 9, 3]}, 'has 9 where "input_ids" has 2'),
        ({"input_ids": [1, 2, 3], "labels": [2, 3]}, "has 2 values"),
        ({"input_ids": [1, 2, 3], "labels": [1, -100, -100]}, "no token to learn"),
        ({"messages": [user("q"), assistant([{"kind": "text", "text": "a"}])]}, "unknown form"),
        ({"messages": [user("q"), assistant({"content_type": "text", "text": "a"})]}, "unknown form"),
        ({"messages": [user("q"), assistant([{"textBlock": {"text": "a"}}])]}, "unknown form"),
        ({"messages": [user("q"), assistant("", tool_calls=[{"name": "f", "args_source": {"x": 1}}])]}, "args_source"),
        ({"input_ids": [1, 2, 3], "prompt_length": 2}, "prompt_length"),
        ({"messages": [user("q"), assistant({"success": True, "text": "a"})]}, "unknown form"),
        ({"input_ids": [1, 2.5]}, "whole numbers"),
        ({"input_ids": [1, 2, 0, 0, 0]}, "padding"),
        ({"input_ids": [1, 2, 3], "attention_mask": [1, 0, 1]}, "between others"),
        ({"input_ids": [1, 2, 3, 4], "position_ids": [0, 1, 0, 1]}, "packed"),
        ({"input_ids": [1, 2, 3], "response_mask": [0, 0, 1]}, "response_mask"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(row, message):
    with pytest.raises(InvalidRow, match=message):
        read_row(row)


@pytest.mark.parametrize(
    "row",
    [
        {"input_ids": [5, 6, 7, 8], "labels": [-100, -100, 7, -100]},
        {"input_ids": [5, 6, 7], "target_ids": [-100, -100, 7]},
        {"input_ids": "[5, 6, 7]", "completion_mask": "[0, 0, 1]"},
        {"input_ids": [5, 6, 7, 8], "labels": [5, 6, 7, 8], "assistant_masks": [1, 0, 1, 0]},
        {"input_ids": [0, 5, 6, 7, 0], "labels": [0, 5, -100, 7, 0], "attention_mask": [0, 1, 1, 1, 0]},
    ],
)
def test_token_ids_are_learned_as_their_labels_and_masks_say(row):
    assert [(read.example, read.unused) for read in read_row(row)] == [(Example([5, 6, 7], [-100, -100, 7]), ())]


def test_token_ids_alone_are_all_learned_but_the_first():
    assert read_row({"input_ids": [5, 6, 7]})[0].example == Example([5, 6, 7], [-100, 6, 7])


def test_what_is_left_out_inside_a_row_is_counted():
    answered = {"question": "q", "answers": [{"text": "a", "answer_start": 0}]}
    qas = [answered, {"question": "r", "answers": []}, {"question": "s", "answers": []}, answered | {"weight": 0}]
    data = prepared([{"paragraphs": [{"context": "c", "qas": qas}]}])
    assert (len(data.train), data.left_out) == (1, {"unanswered": 2, "switched off": 1})


@pytest.mark.parametrize(
    "response",
    [
        {"candidates": [{"content": {"parts": [{"text": "a"}]}}]},
        {"choices": [{"text": "a", "finish_reason": "stop"}]},
        {"content": [{"type": "text", "text": "a"}]},
    ],
)
def test_a_servers_response_is_refused_with_the_path_that_reads_it(response):
    row = {"prompt": "q", "response": response}
    with pytest.raises(InvalidRow, match="Pass its path") as refusal:
        read_row(row)
    assert chats(row, completion_column=str(refusal.value).split("--completion-column ")[1].split(". ")[0]) == [PAIR]


def test_a_reasoning_column_may_hold_parts():
    row = {"question": "q", "reasoning": [{"type": "text", "text": "r"}], "answer": "a"}
    assert chats(row) == [[user("q"), assistant("a", reasoning_content="r")]]


def test_a_file_of_one_tree_with_ranks_as_text_gives_its_best_reply(tmp_path):
    replies = [{"role": "assistant", "text": text, "rank": rank} for text, rank in ("b1", "a0")]
    tree = {"prompt": {"role": "prompter", "text": "q", "replies": replies}}
    assert texts(write_jsonl(tmp_path / "a.jsonl", [tree])) == [["q", "a"]]
