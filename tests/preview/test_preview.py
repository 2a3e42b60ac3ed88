import json
import shutil

import pytest

from lora_ffn.cli import main
from lora_ffn.errors import LoraFfnError
from lora_ffn.preview import token_check
from lora_ffn.preview.report import preview_data
from tests.data.support import assistant, user, write_jsonl
from tests.tiny import CHATML, tiny_model, tiny_tokenizer


@pytest.fixture
def weightless(tiny_folder, tmp_path):
    return str(shutil.copytree(tiny_folder, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors")))


def test_json_has_every_row_in_file_order(weightless, tmp_path, capsys):
    chats = [[user(f"q{i}"), assistant(f"a{i}")] for i in range(20)]
    path = write_jsonl(tmp_path / "a.jsonl", [{"messages": chat} for chat in chats])
    main(["data", "--model", weightless, "--data", str(path), "--json"])
    tokenizer, expected = tiny_tokenizer(), []
    for chat in chats:
        start = len(tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True, return_dict=False))
        ids = tokenizer.apply_chat_template(chat, return_dict=False)[:-1]
        expected.append({"input_ids": ids, "labels": [-100] * start + ids[start:]})
    assert [json.loads(line) for line in capsys.readouterr().out.splitlines()] == expected


def test_the_report_marks_learned_text_and_keeps_markup_as_text(weightless, tmp_path, capsys):
    rows = [{"prompt": "[red]q[/red]", "completion": "[/b]\x1b[2J"}, {"prompt": "q" * 600, "completion": "a"}]
    main(["data", "--model", weightless, "--data", str(write_jsonl(tmp_path / "a.jsonl", rows))])
    out, err = capsys.readouterr()
    assert "[red]q[/red]" in out and "⟦[/b]\\x1b[2J<|im_end|>⟧" in out
    assert "1 too long" in out and "a.jsonl, row 2" in err


def test_duplicates_overlap_and_sharing_are_counted():
    row, other = {"prompt": "q", "completion": "a"}, {"prompt": "r", "completion": "a"}
    preview = preview_data(tokenizer=tiny_tokenizer(), data=[row] * 4, eval_data=[row, other], batch_size=4)
    assert (preview.duplicates, preview.overlap, preview.shared) == (3, 1, 0.75)
    assert preview.histogram == [(22, 22, 4)]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"patience": 2}, "--eval-every"), ({"budget": 1}, "too small"), ({"eval_every": 1}, "held-out rows")],
)
def test_options_that_training_refuses_are_refused(weightless, options, message):
    with pytest.raises(LoraFfnError, match=message):
        preview_data(model=weightless, data=[{"prompt": "q", "completion": "a"}], **options)


@pytest.mark.parametrize("tied", [False, True])
def test_an_untrained_stop_token_is_named_and_only_that_loads_the_model(weightless, monkeypatch, tied):
    rows, model = [{"prompt": "q", "completion": "a"}], tiny_model(tie_word_embeddings=tied)
    model.save_pretrained(weightless)
    with monkeypatch.context() as patch:
        patch.delattr(token_check, "load_model")
        assert len(preview_data(model=weightless, data=rows, chat_template=CHATML).data.train) == 1
    model.lm_head.weight.data[2] = model.lm_head.weight.data[0] * 1.01
    model.save_pretrained(weightless)
    assert 'never trained on "<|im_end|>"' in preview_data(model=weightless, data=rows).data.notices[-1]


def test_a_check_that_needs_missing_weights_is_named(weightless):
    options = {"model": weightless, "data": [{"prompt": "q", "completion": "a"}], "eval_fraction": 0}
    assert preview_data(**options).data.notices == []
    assert preview_data(**options, chat_template=CHATML).data.notices[0].startswith("Not checked")
