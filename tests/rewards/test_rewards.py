import asyncio
import json
import math
from decimal import Decimal
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lora_ffn import LoraFfnError
from lora_ffn.config.data import DataOptions
from lora_ffn.config.inference import SamplingOptions
from lora_ffn.config.objective import RewardOptions
from lora_ffn.data.chat.format import ChatFormat
from lora_ffn.data.prepare import prepare
from lora_ffn.generation.choose import Completion
from lora_ffn.loading.arguments import resolve_args
from lora_ffn.objectives.grpo import advantages
from lora_ffn.rewards.builtin import last_number
from lora_ffn.rewards.find import check_rows, find_rewards
from lora_ffn.rewards.rollouts import score_groups
from tests.rewards.support import EOS
from tests.tiny import tiny_tokenizer

TOKENIZER = tiny_tokenizer()
ROWS = [
    {"prompt": "One?", "answer": "So 3 + 1,000 = 1,003.\n#### 1003"},
    {"prompt": "Two?", "answer": "7", "hint": [1]},
]


def scored(reward, replies=("a", "b"), rows=ROWS, weights=None):
    """The rollouts, if every row gets these replies."""
    options, objects = resolve_args(RewardOptions, None, {"reward": reward, "reward_weights": weights})
    rewards = find_rewards(options, objects.rewards)
    corpus = prepare(DataOptions(eval_fraction=0), TOKENIZER, context_length=None, rows=rows, kind="prompts").train
    check_rows(rewards, corpus)
    completions = [
        Completion((1,), 99, SamplingOptions(), tokens=[*TOKENIZER.encode(reply), EOS], stopped=True)
        for _ in rows
        for reply in replies
    ]
    return [own for group in score_groups(rewards, ChatFormat(TOKENIZER), corpus, completions) for own in group]


def rewards_of(*arguments, **options):
    return [rollout.reward for rollout in scored(*arguments, **options)]


def test_a_function_gets_trls_arguments():
    seen = {}
    scored(lambda **arguments: seen.update(arguments) or [0] * 4)
    assert seen["prompts"] == ["One?", "One?", "Two?", "Two?"] and seen["completions"] == ["a", "b"] * 2
    assert seen["completion_ids"][0] == [*TOKENIZER.encode("a"), EOS]
    assert seen["answer"][1:3] == [ROWS[0]["answer"], "7"] and seen["hint"] == [None, None, [1], [1]]


@pytest.mark.parametrize("column", ["prompt", "messages"])
def test_a_chat_prompt_gives_chat_completions(column):
    chat = [{"role": role, "content": "x"} for role in ("user", "assistant", "user")]
    seen = {}
    scored(lambda **arguments: seen.update(arguments) or [0], ["a"], [{column: chat}])
    assert seen["prompts"] == [chat] and seen["completions"] == [[{"role": "assistant", "content": "a"}]]


def test_trls_own_rewards_work_by_name():
    pytest.importorskip("trl")
    rows = [{"prompt": [{"role": "user", "content": "x"}]}]
    assert rewards_of("trl.rewards:think_format_reward", ["<think>a</think>b", "b"], rows) == [1, 0]


def test_rewards_are_weighted_and_none_is_skipped():
    functions = [lambda completions: [1, None, 3, None], lambda completions: [10, 20, None, None], "regex:c"]
    rollouts = scored(functions[:2], weights=[2, -1])
    assert [rollout.reward for rollout in rollouts] == [-8, -20, 6, None]
    assert rollouts[0].scores == {"lambda": 1, "lambda_2": 10}
    assert rewards_of(functions)[3] == 0


def test_async_functions_arrays_and_objects_work_inside_a_running_loop():
    async def waiting(completions, **_):
        await asyncio.sleep(0)
        return np.arange(4)

    class Judge:
        def __call__(self, completions, scale=2):
            return [torch.tensor(1.0) * scale, True, False, np.float32(0.5)]

    async def notebook():
        return scored([waiting, Judge(), partial(lambda completions, by: torch.full([4], by), by=10)])

    rollouts = asyncio.run(notebook())
    assert [rollout.reward for rollout in rollouts] == [12, 12, 12, 13.5]
    assert list(rollouts[0].scores) == ["waiting", "Judge", "lambda"]


def test_one_reward_cannot_change_what_another_sees():
    def careless(hint, completions, log_metric, log_extra):
        hint[2].append(completions.pop())
        log_metric("calls", 1)
        log_extra("guess", "wxyz")
        return [0] * 4

    rollouts = scored([careless, lambda hint, completions: [len(own or ()) + len(completions) for own in hint]])
    assert [rollout.reward for rollout in rollouts] == [4, 4, 5, 5]
    assert (rollouts[1].extras, rollouts[1].logged) == ({"guess": "x"}, {"calls": 1})


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (
            lambda answer: [1 / (len(own) - 1) for own in answer],
            r'on row 2 \("Two\?"\): ZeroDiv.*test_rewards.py, line',
        ),
        (lambda answer: [0, 0, 0, math.nan], r"returned nan for row 2 .*to the reply 'b'"),
        (lambda answer: [math.inf, 0, 0, 0], r"returned inf for row 1"),
        (lambda answer: [0, "1", 0, 0], r"returned '1' for row 1"),
        (lambda answer: [0, 0], r"returned 2 scores for 4 completions, the first of them to row 1"),
        (lambda answer: 1.0, r"returned 1.0 for 4 completions"),
        (lambda answer: [0] * 2 if len(answer) == 2 else exit("\x1b[2J"), r"none of its rows alone: SystemExit: \\x1b"),
    ],
)
def test_a_faulty_reward_is_named_with_its_row(function, message):
    with pytest.raises(LoraFfnError, match=f"The reward lambda .*{message}"):
        scored(function)


def test_a_file_is_loaded_once_and_can_import_its_neighbours(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(tmp_path / "elsewhere")  # so that the path is put back
    (tmp_path / "beside_rewards.py").write_text("ONE = 1")
    (file := tmp_path / "mine.py").write_text(
        "from beside_rewards import ONE\nprint('loaded')\nfirst = second = lambda completions: [ONE] * 4\n"
    )
    assert scored([f"{file}:first", f"{file}:second"])[0].scores == {"first": 1, "second": 1}
    assert capsys.readouterr().out == "loaded\n"


@pytest.mark.parametrize(
    ("reward", "text", "message"),
    [
        ("exact", "", 'no reward "exact".*Did you mean "exact_match"'),
        ("file.py", "", "FILE.py:FUNCTION"),
        ("other.py:f", "", "there is no file other.py"),
        ("file.py:scores", "def score(): pass", 'no function "scores".*Did you mean "score"'),
        ("file.py:f", "\n1 / 0", "file.py, line 2: ZeroDivisionError"),
        ("file.py:f", "def f(:", r"SyntaxError.*line 1"),
        ("regex", "", "needs its pattern"),
        ("regex:(", "", "not a regular expression"),
        ("json:other.json", "", "other.json"),
        ("json:file.py", "{", "cannot read a JSON schema"),
        ("json:file.py", '{"type": "thing"}', "cannot read a JSON schema"),
        ("<letters>", "", "no reward"),
    ],
)
def test_a_name_that_gives_no_reward_is_explained(tmp_path, monkeypatch, reward, text, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "file.py").write_text(text)
    with pytest.raises(LoraFfnError, match=message):
        scored(reward)


@pytest.mark.parametrize(("weights", "message"), [([1, 2], "2 weights for 1 reward"), ([0], "all 0")])
def test_weights_must_fit(weights, message):
    with pytest.raises(LoraFfnError, match=message):
        scored("json", weights=weights)


@pytest.mark.parametrize(
    ("reward", "right", "wrong"),
    [
        ("exact_match", [" 7\n", "<think>8?</think>7"], ["7.", "", "<think>7</think>8"]),
        ("final_number", ["3 + 4 = 7.", "$7.00", "8-7"], ["7 or 8", "-7", "seven", "0.7", "7,000"]),
        (r"regex:^\d+:\d+$", ["12:30"], ["at 12:30"]),
        ("json", ['{"a": 1}', " []\n"], ["7", '{"a": NaN}', "```json\n{}\n```", "{} and", "[" * 99_999]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_built_in_rewards(reward, right, wrong):
    assert rewards_of(reward, right + wrong, ROWS[1:]) == [1] * len(right) + [0] * len(wrong)


def test_json_is_checked_against_a_schema_and_nothing_is_fetched(tmp_path):
    schema = {"type": "object", "properties": {"age": {"$ref": "#/$defs/n"}}, "$defs": {"n": {"type": "integer"}}}
    (file := tmp_path / "schema.json").write_text(json.dumps(schema))
    assert rewards_of(f"json:{file}", ['{"age": 3}', '{"age": "3"}', "[]"], ROWS[:1]) == [1, 0, 0]
    (outer := tmp_path / "outer.json").write_text(json.dumps({"$ref": file.as_uri()}))
    with pytest.raises(LoraFfnError, match="Unresolvable"):
        scored(f"json:{outer}", ["{}"])


def test_final_number_needs_a_number_in_every_answer():
    assert rewards_of("final_number", ["It is 1,003"]) == [1, 0]
    with pytest.raises(LoraFfnError, match=r"needs an answer with a number in every row, and row 3"):
        scored("final_number", rows=[*ROWS, {"prompt": "Three?", "answer": "many"}])


@given(st.decimals(-(10**9), 10**9, places=2), st.sampled_from(["", ","]), st.sampled_from(["", ".", " apples, or so"]))
def test_the_last_number_is_read_however_it_is_written(number, separator, ending):
    assert last_number(f"2 + 2 is not {number:{separator}f}{ending}") == Decimal(number)


@given(st.lists(st.none() | st.floats(-100, 100), min_size=2, max_size=8))
def test_advantages_sum_to_zero_and_keep_the_rewards_order(rewards):
    found = advantages(rewards)
    assert sum(found) == pytest.approx(0, abs=1e-6)
    known = sorted((reward, value) for reward, value in zip(rewards, found, strict=True) if reward is not None)
    assert [value for _, value in known] == sorted(value for _, value in known)
    assert advantages([rewards[0]] * 3) == [0, 0, 0]
