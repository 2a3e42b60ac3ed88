"""What the rows teach beyond the adapter, and what became of them, in a run and the commands that use it."""

import json
import shutil

import pytest

import lora_ffn
from lora_ffn.data import prepare as prepare_module
from lora_ffn.errors import LoraFfnError
from lora_ffn.runs.record import read_run
from tests.data.support import assistant, prepared, system, user, write_jsonl
from tests.tiny import tiny_model, tiny_tokenizer

CHATS = [{"messages": [system("Be brief."), user(f"q{i}"), assistant(f"a{i}")]} for i in range(10)]
PAIRS = [{"prompt": f"q{i}", "completion": f"a{i}"} for i in range(10, 20)]
TOKENIZED = [{"input_ids": [1, 40 + i // 2, 60 + i, 2], "labels": [-100, -100, 60 + i, 2]} for i in range(20)]
QUICK = {"max_steps": 1, "rank": 2, "engine": "plain", "dtype": "float32", "sample_tokens": 2}


@pytest.fixture
def train(tiny_folder, tmp_path):
    return lambda **options: lora_ffn.finetune(**{"model": tiny_folder, "output": tmp_path / "run"} | QUICK | options)


@pytest.fixture(scope="module")
def extended(tmp_path_factory):
    """No weights, and a tokenizer with one token more than the model."""
    folder, tokenizer = tmp_path_factory.mktemp("extended"), tiny_tokenizer()
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(folder)
    tiny_model(vocab_size=259).config.save_pretrained(folder)
    return folder


def test_a_system_prompt_is_remembered_only_if_every_chat_has_it():
    other = {"messages": [system("Be long."), user("q"), assistant("a")]}
    assert prepared(CHATS).format.system == "Be brief."
    assert prepared(CHATS, system="Mine.").format.system == "Mine."
    assert [prepared([*CHATS, row]).format.system for row in (other, PAIRS[0])] == [None, None]


def test_a_shared_system_prompt_acts_as_the_option_does(train, tmp_path):
    assert (
        prepared(CHATS, eval_rows=PAIRS).fingerprint == prepared(CHATS, eval_rows=PAIRS, system="Be brief.").fingerprint
    )
    run = train(data=write_jsonl(tmp_path / "a.jsonl", CHATS), eval_data=write_jsonl(tmp_path / "b.jsonl", PAIRS))
    loaded = lora_ffn.load(run.output, dtype="float32")
    assert "system\nBe brief." in loaded.tokenizer.decode(loaded.chat.prompt_ids([user("q")]))
    for data in (None, PAIRS):
        scores = lora_ffn.evaluate(run.output, data=data, metrics="loss", dtype="float32", base=False)
        assert scores.totals["loss"] == pytest.approx(run.eval_loss, rel=1e-4)


def test_a_run_that_evaluated_without_the_shared_system_prompt_keeps_its_rows(train, tmp_path, monkeypatch):
    files = {"data": write_jsonl(tmp_path / "a.jsonl", CHATS), "eval_data": write_jsonl(tmp_path / "b.jsonl", PAIRS)}
    summary = prepare_module.Summary
    with monkeypatch.context() as patch:
        patch.setattr(prepare_module, "Summary", lambda **values: summary(**values | {"system": None}))
        run = train(**files)
    assert read_run(run.output).format["system"] is None
    assert train(**files, resume=True).eval_loss == run.eval_loss
    scores = lora_ffn.evaluate(run.output, metrics="loss", dtype="float32", base=False)
    assert scores.totals["loss"] == pytest.approx(run.eval_loss, rel=1e-4)


def test_rows_left_out_and_unused_columns_are_shown_and_recorded(train, capsys):
    rows = [
        *PAIRS,
        PAIRS[0] | {"topic": "x"},
        {"prompt": "q", "completion": ""},
        {"prompt": "q" * 600, "completion": "a"},
    ]
    run = train(data=rows, skip_invalid=True)
    stored = json.loads((run.output / "run.json").read_bytes())
    assert (stored["left_out"], stored["unused_columns"]) == ({"invalid": 1, "too long": 1}, ["topic"])
    assert '"topic"' in capsys.readouterr().out
    assert prepared(rows[:-2]).notices == ['Unused columns: "topic".']


def test_rows_from_python_are_asked_for_without_a_word_of_the_demo(train):
    rows = [{"text": f"q{i}", "category": "a"} for i in range(10)]
    run = train(data=rows, prompt_column="text", completion_column="category")
    with pytest.raises(LoraFfnError, match="came from Python") as error:
        lora_ffn.evaluate(run.output)
    assert "demo" not in str(error.value)


def test_pre_tokenized_rows_are_kept_as_given_and_split_by_their_prompts():
    data = prepared([*TOKENIZED, {"input_ids": [5] * 9, "labels": [5] * 9}], max_length=8, eval_fraction=0.2)
    assert ([vars(example) for (example,) in data.all_rows], data.left_out) == (TOKENIZED, {"too long": 1})
    assert (len(data.held_out), len(set(data.held_out.indices // 2))) == (4, 2)


def test_pre_tokenized_rows_have_a_loss_and_no_answers(train):
    run = train(data=TOKENIZED)
    assert not run.samples and run.eval_loss > 0
    assert lora_ffn.evaluate(run.output, data=TOKENIZED, metrics="loss").scores.rows == 20
    with pytest.raises(LoraFfnError, match=r"Pre-tokenized.*--metrics loss"):
        lora_ffn.evaluate(run.output, data=TOKENIZED, metrics="exact_match")
    with pytest.raises(LoraFfnError, match=r"row 1: .*a prompt must be text"):
        lora_ffn.generate(run.output, data=TOKENIZED)
    with pytest.raises(LoraFfnError, match=r"row 21: .*token id 264.*end at 263"):
        train(data=[*TOKENIZED, {"input_ids": [1, 264, 2], "labels": [-100, -100, 2]}], overwrite=True)


def test_a_token_that_the_model_lacks_is_named_before_any_weights_load(train, extended):
    rows = [*PAIRS, {"prompt": "<new>", "completion": "a"}]
    for command in (
        lambda: train(model=extended, data=rows),
        lambda: train(model=extended, data=PAIRS, eval_data=rows),
        lambda: lora_ffn.preview_data(model=extended, data=rows),
        lambda: lora_ffn.evaluate(extended, data=rows),
    ):
        with pytest.raises(LoraFfnError, match=r'row 11: it holds the token "<new>" \(id 259\).*no embedding'):
            command()
    for raw in (False, True):
        with pytest.raises(LoraFfnError, match=r'"<new>".*no embedding'):
            lora_ffn.generate(extended, "<new>", raw=raw)


def test_an_eos_that_the_model_lacks_is_named(train, extended, tmp_path):
    folder, tokenizer = shutil.copytree(extended, tmp_path / "model"), tiny_tokenizer()
    tokenizer.add_special_tokens({"eos_token": "<stop>"})
    tokenizer.save_pretrained(folder)
    for command in (
        lambda: lora_ffn.evaluate(folder, data=[{"text": "words"}]),
        lambda: train(model=folder, data=PAIRS),
        lambda: lora_ffn.generate(folder, "q"),
    ):
        with pytest.raises(LoraFfnError, match=r'"<stop>".*no embedding'):
            command()


def test_rows_labelled_bad_are_counted_and_never_learned():
    rows = [pair | {"label": i > 2} for i, pair in enumerate(PAIRS)]
    data = prepared(rows, prompt_column="prompt", completion_column="completion")
    assert (len(data.train), list(data.left_out.values())) == (7, [3])
