import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lora_ffn.config.data import DataOptions
from lora_ffn.data import build
from lora_ffn.data import prepare as prepare_module
from lora_ffn.errors import LoraFfnError
from tests.data.support import assistant, learned, prepared, user, write_jsonl
from tests.tiny import CHATML, tiny_tokenizer

TOKENIZER = tiny_tokenizer()
ROWS = [{"prompt": f"q{i}", "completion": f"a{i}"} for i in range(40)]


def prompts(corpus):
    return [corpus.conversation(i).messages[0]["content"] for i in range(len(corpus))]


def test_no_data_gives_the_demo():
    data = prepare_module.prepare(DataOptions(), TOKENIZER, context_length=512)
    assert (data.demo, len(data.train), len(data.held_out), data.all_rows.duplicates) == (True, 270, 30, 0)
    assert not prepared(ROWS).demo


def test_rows_keep_their_order_across_batches(monkeypatch):
    monkeypatch.setattr(build, "BATCH_CHARACTERS", 200)
    data = prepared(ROWS[::-1])
    assert data.held_out is None
    assert [learned(data, i) for i in range(40)] == [[f"a{i}<|im_end|>"] for i in reversed(range(40))]
    assert data.train.tokens.tolist() == [len(row[0].input_ids) for row in data.train]


def test_an_invalid_row_stops_the_run_unless_skipped(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [ROWS[0], *[{"prompt": "q", "completion": ""}] * 3, ROWS[1]])
    with pytest.raises(LoraFfnError, match=r'(?s)a\.jsonl, row 2: "completion" is empty.*2 rows more.*--skip-invalid'):
        prepared(path)
    for _ in ("cold", "cached"):
        data = prepared(path, skip_invalid=True)
        assert (prompts(data.train), data.left_out) == (["q0", "q1"], {"invalid": 3})


def test_a_chat_over_the_limit_is_left_out_whole():
    fits = prepared(ROWS[:1]).train.longest
    data = prepared([ROWS[10], ROWS[0]], context_length=fits)
    assert (prompts(data.train), learned(data), data.left_out) == (["q0"], ["a0<|im_end|>"], {"too long": 1})
    with pytest.raises(LoraFfnError, match=r"no usable row.*too long.*--max-length"):
        prepared(ROWS, max_length=fits - 1)
    with pytest.raises(LoraFfnError, match="context length, 512"):
        prepared(ROWS, max_length=513)


@given(st.text("ab \n#", min_size=1, max_size=80).filter(str.strip), st.integers(2, 30))
def test_a_document_is_split_with_every_token_trained_once(tmp_path_factory, text, limit):
    (path := tmp_path_factory.mktemp("text") / "a.md").write_text(text)
    corpus = prepared(path, TOKENIZER, max_length=limit).train
    labels = [label for (example,) in corpus for label in example.labels if label != -100]
    assert labels == [*TOKENIZER(text)["input_ids"][1:], TOKENIZER.eos_token_id]
    assert corpus.longest <= limit


def test_a_changed_file_tokenizer_template_or_option_is_never_served_from_the_cache(tmp_path, monkeypatch):
    path, template = tmp_path / "a.jsonl", tmp_path / "t.jinja"
    template.write_text(CHATML)
    tokenizer, options = tiny_tokenizer(), {"chat_template": template}

    def rewrite(row):
        write_jsonl(path, [row])
        os.utime(path, (0, 0))

    changes = [
        lambda: rewrite(ROWS[0]),
        lambda: rewrite(ROWS[1]),
        lambda: tokenizer.add_tokens(["a1"]),
        lambda: template.write_text("!" + CHATML),
        lambda: options.update(system="s"),
    ]
    seen = set()
    for number, change in enumerate(changes):
        change()
        warm = prepared(path, tokenizer, **options)
        with monkeypatch.context() as patch:
            patch.setenv("LORA_FFN_CACHE", str(tmp_path / f"cold{number}"))
            assert warm.train[0] == prepared(path, tokenizer, **options).train[0]
        seen.add(warm.fingerprint)
    assert len(seen) == len(changes)


def test_ranks_that_start_together_prepare_once(tmp_path, monkeypatch):
    built = []
    monkeypatch.setattr(prepare_module, "build_corpus", lambda *a, **k: built.append(build.build_corpus(*a, **k)))
    path = write_jsonl(tmp_path / "a.jsonl", ROWS)
    with ThreadPoolExecutor(4) as ranks:
        fingerprints = set(ranks.map(lambda _: prepared(path).fingerprint, range(4)))
    assert len(built) == len(fingerprints) == 1


@given(st.lists(st.integers(0, 15), min_size=1, max_size=60), st.floats(0, 0.99), st.integers(0, 99))
def test_a_split_never_has_a_prompt_on_both_sides(numbers, fraction, seed):
    corpus = prepared([{"prompt": f"q{n}", "completion": f"a{i}"} for i, n in enumerate(numbers)], TOKENIZER).train
    rest, drawn = corpus.split(fraction, seed)
    assert len(rest) > 0 and set(prompts(rest)).isdisjoint(prompts(drawn))
    assert sorted([*rest.indices, *drawn.indices]) == list(range(len(numbers)))


def test_held_out_rows_of_sorted_data_are_drawn_at_random_by_the_seed():
    rows = [{"prompt": f"q{i}", "completion": f"label{i // 100}"} for i in range(400)]
    data = prepared(rows, eval_fraction=0.2)
    assert len(data.held_out) == 80 and set(data.held_out.indices // 100) == {0, 1, 2, 3}
    assert prepared(rows, eval_fraction=0.2, seed=1).fingerprint != data.fingerprint
    assert prepared(rows, eval_fraction=0.2, seed=1, split_seed=0).fingerprint == data.fingerprint
    assert len(prepared(rows, eval_fraction=0.2, max_eval_rows=7).held_out) == 7


def test_evaluation_data_is_kept_whole_and_its_overlap_is_reported():
    data = prepared(ROWS[:30], eval_rows=ROWS[28:], eval_fraction=0.1)
    assert (len(data.train), len(data.held_out)) == (30, 12)
    assert "2 rows of the evaluation data" in data.notices[0]


def test_chats_that_open_with_one_greeting_are_told_apart_by_their_questions():
    rows = [{"messages": [assistant("Hello"), user(f"q{i // 2}"), assistant(f"a{i}")]} for i in range(40)]
    data = prepared(rows, system="s", eval_fraction=0.1)
    assert (len(data.held_out), len(set(data.held_out.indices // 2))) == (4, 2)
