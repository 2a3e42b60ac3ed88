import pytest

from lora_ffn.data.values import InvalidRow, LeftOut
from tests.data.support import assistant, read_row, user

PAIR = {"prompt": "q", "completion": "a"}
BAD = [
    *({"label": value} for value in (False, "false", "FALSE", 0, "0", 0.0, -1, "bad", "thumbs down")),
    *({key: False} for key in ("Label", "kto_tag", "is_good", "isCorrect", "desirable", "chosen")),
    *({"rating": "bad"}, {"reward": -0.5}, {"score": 0}, {"is_bad": True}, {"rejected": True}),
    *({"feedback": {"thumbs_up": False}}, {"metadata": '{"label": "bad"}'}),
    *({"label": value} for value in ("not helpful", "BAD_RESPONSE", "poor", "undesired", "f", "FALSCH")),
    *({key: False} for key in ("passed", "success", "is_safe", "desired", "is_positive", "upvoted")),
    *({"judgement": "bad"}, {"evaluation": "incorrect"}, {"annotations": {"correct": False}}),
]


@pytest.mark.parametrize("mark", [*BAD, {"label": True}, {"kto_tag": "True"}, {"rating": 4}], ids=str)
def test_labelled_data_is_refused_by_its_key(mark):
    with pytest.raises(InvalidRow, match=f'"{next(iter(mark))}.*preference data'):
        read_row(PAIR | mark)


@pytest.mark.parametrize("mark", BAD, ids=str)
def test_a_reply_labelled_bad_is_left_out_when_its_column_is_picked(mark):
    with pytest.raises(LeftOut, match="labelled bad"):
        read_row(PAIR | mark, completion_column="completion")


@pytest.mark.parametrize(
    ("mark", "unused"), [({"label": "True"}, ()), ({"is_bad": 0}, ()), ({"rating": 4}, ("rating",))], ids=str
)
def test_any_other_reply_is_learned_when_its_column_is_picked(mark, unused):
    (row,) = read_row(PAIR | mark, completion_column="completion")
    assert (row.learned_turns, row.unused) == ([1], unused)


def test_a_class_is_no_judgement_of_the_reply():
    row = {"text": "q", "label": 0, "label_text": "cards"}
    assert read_row(row, prompt_column="text", completion_column="label")[0].messages[1] == assistant("0")
    assert read_row(row, prompt_column="text", completion_column="label_text")[0].messages[1] == assistant("cards")
    assert read_row(PAIR | {"label": "sports", "weight": "2 kg"})[0].unused == ("label", "weight")


def test_the_worse_side_of_a_pair_is_never_learned():
    arena = {"prompt": "q", "response_a": "x", "response_b": "y", "winner": "model_b"}
    with pytest.raises(InvalidRow, match="preference data"):
        read_row(arena)
    assert read_row(arena, completion_column="response_b")[0].messages[1] == assistant("y")
    for row, column in ((arena, "response_a"), ({"prompt": "q", "chosen": "yes", "rejected": "no"}, "rejected")):
        with pytest.raises(LeftOut, match="labelled bad"):
            read_row(row, completion_column=column)


def test_openai_preference_rows_keep_their_messages_and_tools():
    request = {"messages": [user("q")], "tools": [{"name": "f"}]}
    row = {"input": request, "preferred_output": [assistant("a")], "non_preferred_output": [assistant("b")]}
    with pytest.raises(InvalidRow, match="--completion-column preferred_output"):
        read_row(row)
    for options in ({}, {"prompt_column": "input"}):
        (read,) = read_row(row, completion_column="preferred_output", **options)
        assert (read.messages, len(read.tools)) == ([user("q"), assistant("a")], 1)
        assert read.unused == ("non_preferred_output",)


OFF = [
    *({key: 0} for key in ("weight", "loss", "loss_weight", "lossScale", "loss_mask", "trainable")),
    *({"train": "false"}, {"masked": True}, {"mask": True}, {"ignore": True}),
    *({"is_target": False}, {"learnable": False}, {"context_only": True}, {"no_grad": True}),
    *({"metadata": {"weight": 0}}, {"additional_kwargs": {"train": False}}),
]


@pytest.mark.parametrize("switch", [*OFF, {"label": False}, {"is_good": "no"}], ids=str)
def test_a_reply_that_is_switched_off_is_context(switch):
    for reply in (assistant("x", **switch), assistant([{"type": "text", "text": "x"} | switch])):
        assert read_row({"messages": [user("q"), reply, user("r"), assistant("a")]})[0].learned_turns == [3]


@pytest.mark.parametrize("switch", OFF, ids=str)
def test_a_row_that_is_switched_off_is_left_out(switch):
    with pytest.raises(LeftOut, match="switched off"):
        read_row(PAIR | switch)


def test_learning_every_token_does_not_learn_a_bad_reply():
    with pytest.raises(LeftOut, match="labelled bad"):
        read_row({"messages": [user("q"), assistant("x", label="bad"), user("r"), assistant("a")]}, learn="all")


@pytest.mark.parametrize(
    ("row", "key"),
    [
        ({"messages": [user("q"), assistant("a", train_detail=[{"train": False}])]}, "train_detail"),
        ({"messages": [user("q"), assistant("a", loss_scale=2)]}, "loss_scale"),
        ({"messages": [user("q"), assistant("a", mask=0)]}, "mask"),
        ({"messages": [user("q"), assistant("a", score=3)]}, "score"),
        ({"messages": [user("q"), assistant([{"text": "x", "train": False}, {"text": "a"}])]}, "train"),
        ({"messages": [user("q") | {"train": True}, assistant("a")]}, "train"),
        ({"messages": [user("q"), assistant("a", disabled=True)]}, "disabled"),
        ({"messages": [user("q"), assistant("a", include=False)]}, "include"),
        ({"messages": [user("q"), assistant("a", annotation={"rating": -1})]}, "rating"),
        ({"messages": [user("q"), assistant("a")], "only_last_turn": True}, "only_last_turn"),
        (PAIR | {"sample_weight": 0.3}, "sample_weight"),
        (PAIR | {"loss_mask": [0, 1]}, "loss_mask"),
        (PAIR | {"labels": [True, False]}, "labels"),
        (PAIR | {"train_on_inputs": True}, "train_on_inputs"),
    ],
)
def test_a_switch_that_cannot_be_applied_is_refused_by_its_key(row, key):
    with pytest.raises(InvalidRow, match=f'{key}"'):
        read_row(row)
