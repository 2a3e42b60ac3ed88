import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from lora_ffn.runs.cards import has_unedited_card, model_card
from lora_ffn.runs.record import read_run


@pytest.mark.parametrize("option", ["resume", "overwrite"])
def test_an_edited_card_is_kept(train, unbroken, tmp_path, option):
    folder = shutil.copytree(unbroken, tmp_path / "run")
    replace(read_run(folder), results={}).write(folder)
    edited = (folder / "README.md").read_text(encoding="utf-8").replace("## Use it", "My notes.\n\n## Use it")
    (folder / "README.md").write_text(edited, encoding="utf-8")
    train(**{option: True})
    assert (folder / "README.md").read_text(encoding="utf-8") == edited


@pytest.mark.parametrize("release", ["first", "this"])
def test_only_an_untouched_card_counts_as_unedited(unbroken, tmp_path, release):
    source = Path(__file__).parent / "first-card" if release == "first" else unbroken
    shutil.copy(source / "run.json", tmp_path)
    (stored,) = source.glob("README.*")  # the first release's is kept as .txt, because ruff reformats Markdown
    card = Path(shutil.copy(stored, tmp_path / "README.md")).read_text(encoding="utf-8")
    assert has_unedited_card(tmp_path)
    for edited in (card + "Notes\n", card.replace("| Strategy", "| Licence | MIT |\n| Strategy")):
        (tmp_path / "README.md").write_text(edited, encoding="utf-8")
        assert not has_unedited_card(tmp_path)


def test_the_name_of_the_base_is_text_and_not_markup(unbroken):
    record = read_run(unbroken)
    card = model_card(replace(record, base=record.base | {"name": "/models/a`b|<i>*c* [d](e)"}))
    page = MarkdownIt().enable("table").render(card)
    name = "a`b|&lt;i&gt;*c* [d](e)"
    assert f"<h1>A LoRA adapter for {name}</h1>" in page and f"<td>{name}</td>" in page


def test_the_cards_example_runs_with_the_stop_tokens_and_the_system_prompt(train, tiny_folder, monkeypatch):
    folder = train(max_steps=1, system="A secret.").output
    card = (folder / "README.md").read_text(encoding="utf-8")
    code = re.search(r"```python\n(.*)```", card, re.DOTALL)[1].replace(repr(Path(tiny_folder).name), repr(tiny_folder))
    monkeypatch.chdir(folder)
    exec(code.replace("max_new_tokens=256", "max_new_tokens=2"), names := {})
    assert names["messages"][0] == {"role": "system", "content": "A secret."} and "A secret." not in card
    assert names["base"].generation_config.eos_token_id == read_run(folder).stop_ids
