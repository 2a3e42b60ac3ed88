"""Preference rows in the forms that other trainers and vendors write."""

import csv
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lora_ffn import LoraFfnError
from lora_ffn.config.data import DataOptions
from lora_ffn.data.prepare import prepare
from tests.data.support import assistant, learned_runs, prepared, system, user
from tests.tiny import tiny_tokenizer

ASKED = [user("q"), assistant("a"), user("r")]
SHAREGPT = [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}, {"from": "human", "value": "r"}]
TRANSCRIPT = "\n\nHuman: q\n\nAssistant: a\n\nHuman: r\n\nAssistant:"
GOOD, BAD = assistant("good"), assistant("bad")
PAIR = {"prompt": "q", "chosen": "good", "rejected": "bad"}


def supervised_example(prompt, reply):
    """What supervised training makes of this reply alone."""
    context = [message | {"weight": 0} if message["role"] == "assistant" else message for message in prompt]
    [[example]] = prepared([{"messages": [*context, assistant(reply)]}]).train
    return example


PAIRS = {
    "trl, strings": (PAIR, [user("q")]),
    "trl, chats": ({"prompt": ASKED, "chosen": [GOOD], "rejected": [BAD]}, ASKED),
    "trl, implicit chats": ({"chosen": [*ASKED, GOOD], "rejected": [*ASKED, BAD]}, ASKED),
    "ultrafeedback": (
        {"prompt": "q", "chosen": [user("q"), GOOD], "rejected": [user("q"), BAD], "messages": [user("q"), GOOD]}
        | {"score_chosen": 8.0, "score_rejected": 0.0},
        [user("q")],
    ),
    "openai": ({"input": {"messages": ASKED}, "preferred_output": [GOOD], "non_preferred_output": [BAD]}, ASKED),
    "llama-factory, sharegpt": (
        {"conversations": SHAREGPT, "chosen": {"from": "gpt", "value": "good"}}
        | {"rejected": {"from": "gpt", "value": "bad"}},
        ASKED,
    ),
    "llama-factory, alpaca": (
        {"instruction": "r", "input": "s", "history": [["q", "a"]], "chosen": "good", "rejected": "bad"},
        [*ASKED[:2], user("r\n\ns")],
    ),
    "orca": ({"system": "s", "question": "q", "chosen": "good", "rejected": "bad"}, [system("s"), user("q")]),
    "hh-rlhf": ({"chosen": f"{TRANSCRIPT} good", "rejected": f"{TRANSCRIPT} bad"}, ASKED),
    "hh-rlhf, split": ({"prompt": TRANSCRIPT, "chosen": " good", "rejected": " bad"}, ASKED),
    "ms-swift": ({"messages": [*ASKED, GOOD], "rejected_response": "bad"}, ASKED),
    "a reply and a worse one": ({"query": "q", "response": "good", "rejected_response": "bad"}, [user("q")]),
    "arena": ({"conversation_a": [*ASKED, BAD], "conversation_b": [*ASKED, GOOD], "winner": "model_b"}, ASKED),
    "pku": ({"prompt": "q", "response_0": "good", "response_1": "bad", "better_response_id": 0}, [user("q")]),
}


@pytest.mark.parametrize(("row", "prompt"), PAIRS.values(), ids=PAIRS)
def test_each_side_has_the_ids_that_supervised_training_gives_it(row, prompt):
    data = prepared([row])
    assert (data.kind, data.left_out) == ("pairs", {})
    assert data.train[0] == [supervised_example(prompt, "good"), supervised_example(prompt, "bad")]


@pytest.mark.parametrize(("row", "prompt"), PAIRS.values(), ids=PAIRS)
def test_a_table_gives_the_same_pairs(row, prompt, tmp_path):
    with (tmp_path / "pairs.csv").open("w", newline="") as file:
        csv.writer(file).writerows([row, [v if isinstance(v, str) else json.dumps(v) for v in row.values()]])
    assert prepared(str(tmp_path / "pairs.csv")).train[0] == prepared([row]).train[0]


def test_a_base_model_gets_one_eos_a_side_even_if_the_data_has_its_own():
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = None
    data = prepared([PAIR | {"chosen": "good<|im_end|>"}], tokenizer)
    assert learned_runs(tokenizer, data.train[0]) == [("q", "good<|im_end|>"), ("q", "bad<|im_end|>")]


@given(start=st.lists(st.sampled_from(["The", " sky", "\nis", "天", " a"]), min_size=1, max_size=4))
def test_without_a_prompt_the_common_whole_words_are_the_prompt(start):
    prompt = "".join(start)
    data = prepared([{"chosen": f"{prompt} green.", "rejected": f"{prompt} grey.", "id": "x"}])
    assert data.train[0] == [supervised_example([user(prompt)], reply) for reply in (" green.", " grey.")]


def test_any_columns_can_be_named_and_the_rest_are_reported():
    row = {"src": "q", "out": {"first": "good", "second": "bad"}, "note": "x"}
    data = prepared([row], prompt_column="src", chosen_column="out.first", rejected_column="out.second")
    assert (data.train[0], data.unused_columns) == (prepared([PAIR]).train[0], ["note"])
    assert prepared([PAIR], chosen_column="rejected", rejected_column="chosen").train[0] == data.train[0][::-1]


def test_tools_reach_both_sides():
    request = {"messages": [user("q")], "tools": [{"name": "lookup"}]}
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = "{{ tools | tojson }}" + tokenizer.chat_template
    rows = [{"input": request, "preferred_output": [GOOD], "non_preferred_output": [BAD]}]
    rows += [request | {"messages": [user("q"), GOOD], "rejected_response": "bad"}]
    for pair in prepared(rows, tokenizer).train:
        assert ["lookup" in context for context, _ in learned_runs(tokenizer, pair)] == [True, True]


def test_pairs_that_teach_nothing_or_do_not_fit_are_counted_and_never_cut():
    rows = [PAIR, PAIR | {"rejected": "good"}, PAIR | {"rejected": " "}, PAIR | {"rejected": "x" * 40}]
    rows += [{"chosen": f"{TRANSCRIPT} good", "rejected": f"{TRANSCRIPT} "}, PAIR | {"weight": 0}]
    rows += [{"prompt": "q", "response_a": "x", "response_b": "y", "winner": "tie (bothbad)"}]
    data = prepared(rows, max_length=40)
    assert list(data.train) == list(prepared([PAIR]).train)
    assert data.left_out == {
        **{"equal on both sides": 1, "empty on one side": 2},
        **{"too long": 1, "switched off": 1, "tied": 1},
    }
    assert any("equal on both sides. The first: the data, row 2" in notice for notice in data.notices)


def test_sides_that_the_template_makes_equal_are_left_out():
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = tokenizer.chat_template.replace("m.content", "m.content | trim")
    assert prepared([PAIR, PAIR | {"rejected": "good\n"}], tokenizer).left_out == {"equal on both sides": 1}


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ({"chosen": [user("q"), GOOD], "rejected": [user("r"), BAD]}, "different prompts"),
        ({"src": "Who?", "chosen": "I do", "rejected": "I do not"}, "--prompt-column"),
        ({"prompt": "", "chosen": "I do", "rejected": "I do not"}, '"prompt" is empty'),
        ({"chosen": "yes", "rejected": "no"}, "no common start"),
        ({"messages": [user("q"), GOOD], "chosen": "good", "rejected": "bad"}, "ends with a reply"),
        (PAIR | {"bad_answer": "x"}, '"rejected" or "bad_answer"'),
        (PAIR | {"images": ["a.png"]}, "images"),
        ({"prompt": "q", "response_a": "x", "response_b": "y", "winner": "gpt"}, "names neither"),
        ({"prompt": "q", "completion": "a"}, "no column holds a rejected reply"),
    ],
)
def test_an_unclear_pair_is_refused_with_its_row(row, problem):
    with pytest.raises(LoraFfnError, match=f"row 3: .*{problem}"):
        prepared([PAIR, PAIR, row])


def test_a_yes_or_no_is_a_rejected_reply_only_beside_a_chosen_one():
    assert prepared([{"prompt": "q", "chosen": "yes", "rejected": "no"}]).kind == "pairs"
    assert prepared([{"prompt": "q", "completion": "a", "rejected": "no"}]).kind == "replies"


def test_the_kind_is_that_of_most_rows_wherever_they_stand():
    rows = [{"prompt": "q", "completion": "a"}, PAIR, PAIR]
    for order in (rows, rows[::-1]):
        data = prepared(order, skip_invalid=True)
        assert (data.kind, data.left_out) == ("pairs", {"invalid": 1})


@pytest.mark.parametrize(
    ("row", "options", "good"),
    [
        ({"prompt": ASKED, "completion": [GOOD], "label": True}, {}, True),
        ({"messages": [*ASKED, GOOD], "label": "False"}, {}, False),
        ({"conversations": [*SHAREGPT, {"from": "gpt", "value": "good"}], "kto_tag": False}, {}, False),
        ({"instruction": "r", "history": [["q", "a"]], "output": "good", "is_bad": 0}, {}, True),
        ({"messages": [*ASKED, GOOD], "metadata": {"feedback": "thumbs down"}}, {}, False),
        ({"prompt": ASKED, "said": "good", "ok": -1}, {"completion_column": "said", "label_column": "ok"}, False),
    ],
)
def test_a_label_judges_the_last_reply(row, options, good):
    data = prepared([row], **options)
    assert (data.kind, data.train.good, data.unused_columns) == ("labelled", [good], [])
    assert data.train[0] == [supervised_example(ASKED, "good")]


def test_a_changed_label_changes_the_fingerprint_and_an_unclear_one_is_refused():
    good, bad = ({"prompt": "q", "completion": "a", "label": label} for label in (True, False))
    assert prepared([good]).fingerprint != prepared([bad]).fingerprint
    for row, problem in ((good | {"label": 2}, "good or bad"), (good | {"is_bad": True}, "disagree")):
        with pytest.raises(LoraFfnError, match=f"row 3: .*{problem}"):
            prepared([good, bad, row])


def test_naming_the_completion_column_means_supervised_rows_and_scores_are_still_refused():
    assert prepared([PAIR], completion_column="chosen").kind == "replies"
    with pytest.raises(LoraFfnError, match="--objective kto"):
        prepared([{"prompt": "q", "completion": "a", "rating": 4}])


@pytest.mark.parametrize(
    ("options", "kind"),
    [({"learn": "all"}, None), ({"completion_column": "chosen"}, "pairs"), ({"chosen_column": "chosen"}, "replies")],
)
def test_an_option_that_the_rows_would_ignore_is_refused(options, kind):
    with pytest.raises(LoraFfnError, match=f"--{next(iter(options)).replace('_', '-')}"):
        prepare(DataOptions(**options), tiny_tokenizer(), context_length=512, rows=[PAIR], kind=kind)


def test_a_prompt_keeps_its_columns_and_has_the_ids_that_inference_gives_it():
    rows = [{"question": "q", "answer": "a", "level": 3}, {"prompt": ASKED, "tests": [1]}]
    tokenizer = tiny_tokenizer()
    corpus = prepare(DataOptions(eval_fraction=0), tokenizer, context_length=512, rows=rows, kind="prompts").train
    for index, chat in enumerate([[user("q")], ASKED]):
        [example] = corpus[index]
        assert example.input_ids == tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        assert (example.label_count, corpus.conversation(index).columns) == (0, rows[index])
