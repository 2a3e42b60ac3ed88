import csv
import datetime
import gzip
import json
import re
import tracemalloc
import zipfile

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lora_ffn import cli
from lora_ffn.data.read import files, json_files
from lora_ffn.errors import LoraFfnError
from tests.data.support import assistant, conversations, learned, learned_runs, prepared, texts, user, write_jsonl

CELLS = ["NA", "None", "null", "NaN", "007", "1.50", "TRUE", "2024-01-02", " padded ", "=1+1", "问题"]
PAIRS = [["Où, alors?", 'Say "hi"; go'], ["two\nlines", "a\u2028b"]]


def write_table(path, rows, encoding="utf-8", **dialect):
    with path.open("w", newline="", encoding=encoding) as file:
        csv.writer(file, **dialect).writerows(rows)
    return path


def write_workbook(path, rows, formats=None):
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    for cell, style in (formats or {}).items():
        workbook.active[cell].number_format = style
    workbook.save(path)
    return path


def test_cells_are_trained_character_for_character(tmp_path):
    table = write_table(tmp_path / "a.csv", [["prompt", "completion"], *(["q", cell] for cell in CELLS)])
    lines = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "q", "completion": cell} for cell in CELLS])
    for path in (table, lines):
        data = prepared(path)
        assert [learned(data, i) for i in range(len(CELLS))] == [[cell + "<|im_end|>"] for cell in CELLS]


cell = st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1).filter(str.strip)


@given(st.lists(st.lists(cell, min_size=2, max_size=2), min_size=1, max_size=4), st.sampled_from(",;\t"))
def test_any_table_is_read_back_exactly(tmp_path_factory, rows, delimiter):
    path = write_table(tmp_path_factory.mktemp("t") / "a.csv", [["question", "answer"], *rows], delimiter=delimiter)
    assert texts(path) == rows


@pytest.mark.parametrize(
    "answer", ["42", "1.50", "1e3", "true", "false", "0", '["é", 1]', '{"城市": null, "from": "a"}']
)
def test_a_json_answer_is_its_json_text(tmp_path, answer):
    (path := tmp_path / "a.jsonl").write_text(f'{{"prompt": "q", "completion": {answer}}}', encoding="utf-8")
    assert texts(path) == [["q", answer]]


@pytest.mark.parametrize(
    ("name", "header", "options"),
    [
        ("a.csv", ["question", "answer"], {"encoding": "utf-8-sig", "quoting": csv.QUOTE_ALL}),
        ("a.csv", ["question", "answer"], {"lineterminator": "\n"}),
        ("a.csv", ["question", "answer"], {"delimiter": ";"}),
        ("a.CSV", [" Question", "ANSWER "], {"delimiter": "\t"}),
        ("a.tsv", ["question", "answer"], {"delimiter": "\t"}),
    ],
)
def test_tables_saved_in_other_ways_give_the_same_rows(tmp_path, name, header, options):
    assert texts(write_table(tmp_path / name, [[], header, PAIRS[0], [], ["", ""], PAIRS[1]], **options)) == PAIRS


def test_every_kind_of_file_gives_the_same_rows(tmp_path):
    import pyarrow
    import pyarrow.parquet

    rows = [{"question": question, "answer": answer} for question, answer in PAIRS]
    lines = "\r\n\r\n".join(json.dumps(row, ensure_ascii=False) for row in rows).encode("utf-8-sig")
    contents = {
        "a.jsonl": lines,
        "a.jsonl.gz": gzip.compress(lines),
        "lines.json": lines,
        "array.json": json.dumps(rows, indent=2).encode(),
        "wrapped.json": json.dumps({"version": 1, "data": rows}).encode(),
    }
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    write_workbook(tmp_path / "a.xlsx", [["question", "answer"], *PAIRS])
    for path in tmp_path.iterdir():
        assert texts(path) == PAIRS, path.name
    assert texts([tmp_path / "a.xlsx", tmp_path / "a.parquet"]) == texts(tmp_path / "a*.json") * 2


def test_a_cell_over_128_kb_is_intact(tmp_path):
    rows = [["q", "word, " * 40_000]]
    assert texts(write_table(tmp_path / "a.csv", [["prompt", "completion"], *rows])) == rows


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "My data\nfront,back\nq,a\n", "row 1 is a title"),
        ("a.csv", "My data,\nfront,back\nq,a\n", "row 1 is a title"),
        ("a.csv", "question,answer\nq,a\nwell, then,a\n", "a.csv, row 3: it has 3 cells"),
        ("a.csv", "question,answer,note\nwell, then,a,\n", "row 2: it has 4 cells"),
        ("a.csv", 'question,answer\nq,"open\nq,a\n', "row 2: a quote is unbalanced"),
        ("a.csv", "question,answer\nq,a\nq, \n", 'a.csv, row 3: "answer" is empty'),
        ("a.csv", "question,answer,answer\nq,a,b\n", 'two columns are named "answer"'),
        ("a.csv", "question,answer\nq,a\nquestion,answer\n", "row 3: it repeats the header"),
        ("a.csv", "question,answer\n", "no usable row"),
        ("a.jsonl", '{"prompt": "q", "completion": "a"}\n\n{"prompt": \n', "a.jsonl, row 3: it is not valid JSON"),
        ("a.jsonl", '{"prompt": "q", "completion": "a", "prompt": "r"}', 'the key "prompt" occurs twice'),
        ("a.jsonl", '{"prompt": "q", "completion": "cut \\ud83d"}', "row 1: it holds half of a character"),
        ("a.jsonl", '{"prompt": "q", "completion": ' + "[" * 65 + "1" + "]" * 65 + "}", "more than 64 levels"),
        ("a.jsonl", "[" * 200_000, "more than 64 levels"),
        ("a.json", "[" * 200_000, "more than 64 levels"),
        ("a.jsonl", '{"text": "' + "x" * 8_000_000 + '"}', "row 1: it has more than 8,000,000 characters"),
        ("a.csv", "text\n" + "x" * 8_000_001, "row 2: .* too large"),
        ("a.json", '{"prompt": ["q", "r"], "completion": ["a", "b"]}', "for each column"),
        ("a.jsonl", '{"prompt": {"0": "q", "1": "r"}, "completion": {"0": 1, "1": 2}}', "for each column"),
        ("a.jsonl.gz", "not gzip", "Cannot read"),
        ("a.xlsx", "not a workbook", "as a workbook"),
        ("a.parquet", "not Parquet", "as Parquet"),
        ("a.pdf", "", "no known kind"),
    ],
    ids=lambda value: value[:30],
)
def test_a_broken_file_is_refused_with_its_cause(tmp_path, name, content, message):
    (tmp_path / name).write_text(content, encoding="utf-8")
    with pytest.raises(LoraFfnError, match=message):
        prepared(tmp_path / name)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_an_encoding_is_never_guessed(tmp_path, encoding):
    path = write_table(tmp_path / "a.csv", [["question", "answer"], PAIRS[0]], encoding=encoding)
    with pytest.raises(LoraFfnError, match="--encoding"):
        texts(path)
    assert texts(path, encoding=encoding) == PAIRS[:1]


def test_workbook_cells_are_read_as_shown_or_refused(tmp_path):
    values = [7, 1.5, True, datetime.date(2024, 1, 2), 0.1 + 0.2]
    rows = [["question", "answer", "unused"], *(["q", value, 0.25] for value in values)]
    path = write_workbook(tmp_path / "a.xlsx", rows, {"B2": "000", "B3": "0.00", "C2": "0%"})
    assert [answer for _, answer in texts(path)] == ["007", "1.50", "TRUE", "2024-01-02", "0.3"]
    with pytest.raises(LoraFfnError, match=r'row 2: "unused" is stored as 0\.25 in the format "0%"'):
        texts(path, completion_column="unused")


def test_a_workbook_with_several_sheets_needs_a_choice(tmp_path):
    workbook = openpyxl.Workbook()
    for name in ("train", "test"):
        sheet = workbook.create_sheet(name)
        sheet.append(["question", "answer"])
        sheet.append([name, name])
    workbook.save(path := tmp_path / "a.xlsx")
    with pytest.raises(LoraFfnError, match=r'"train", "test".*--split'):
        texts(path)
    data = prepared(path, split="train", eval_split="test")
    assert (learned(data), data.held_out.conversation(0).messages[0]) == (["train<|im_end|>"], user("test"))


def test_a_folder_never_trains_on_its_test_file_or_its_readme(tmp_path):
    for name in ("train-0", "train-1", "test"):
        write_jsonl(tmp_path / f"{name}.jsonl", [{"prompt": name, "completion": name}])
    (tmp_path / "README.md").write_text("About")
    data = prepared(tmp_path)
    assert [learned(data, i) for i in range(len(data.train))] == [["train-0<|im_end|>"], ["train-1<|im_end|>"]]
    assert "README.md, test.jsonl" in data.notices[0]
    assert prepared(tmp_path, eval_split="test").held_out.conversation(0).messages[0] == user("test")


@pytest.mark.parametrize("names", [("training_data", "validation_data"), ("TrainSet", "TestSet"), ("data", "test")])
def test_a_folders_splits_may_be_spelt_out(tmp_path, names):
    for name in names:
        write_jsonl(tmp_path / f"{name}.jsonl", [{"prompt": "q", "completion": name}])
    assert texts(tmp_path) == [["q", names[0]]]
    assert prepared(tmp_path, eval_data=tmp_path).held_out.conversation(0).messages[1] == assistant(names[1])


@pytest.mark.parametrize(
    ("names", "read"),
    [(["bus.md", "train-tickets.md"], 2), (["README.md", "wiki.train.txt", "wiki.test.txt"], 1)],
)
def test_documents_are_split_by_name_only_if_all_are_named_so(tmp_path, names, read):
    for name in names:
        (tmp_path / name).write_text(name)
    assert [row.text for row in conversations(tmp_path)] == names[2 - read : 2]


def test_windows_line_breaks_inside_a_cell_are_kept_and_reported(tmp_path):
    data = prepared(write_table(tmp_path / "a.csv", [["question", "answer"], ["q", "a"], ["q", "a\r\nb"]]))
    assert learned(data, 1) == ["a\r\nb<|im_end|>"]
    assert data.notices[0].startswith("1 row with Windows line breaks") and data.notices[0].endswith("row 3")


def test_a_missing_file_names_the_nearest(tmp_path):
    (tmp_path / "train.csv").touch()
    with pytest.raises(LoraFfnError, match=r'Did you mean "train\.csv"'):
        texts(tmp_path / "trian.csv")


def test_a_document_too_large_for_a_row_is_read_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "SECTION_CHARACTERS", 50)
    text = "".join(f"line {i}\n" for i in range(40))
    (path := tmp_path / "a.txt").write_bytes(text.replace("\n", "\r\n").encode())
    sections = [row.text for row in conversations(path)]
    assert len(sections) > 1 and "".join(sections) == text


def test_datasets_give_the_rows_that_they_were_made_from(tmp_path):
    import datasets

    from lora_ffn.config.data import DataOptions
    from lora_ffn.data.prepare import read_conversations

    calls = [[{"name": "f", "arguments": arguments}] for arguments in ({"a": 1}, {"b": "x"})]
    rows = [{"messages": [user("q"), assistant("", tool_calls=call)]} for call in calls]
    table, expected = datasets.Dataset.from_list(rows), conversations(rows)
    assert list(read_conversations(DataOptions(), table)) == expected
    splits = datasets.DatasetDict(train=table, test=table.select([1]))
    splits.save_to_disk(tmp_path)
    assert conversations(tmp_path) == expected


@pytest.mark.parametrize(
    "answer",
    ['{"price": 1.50}', "[1e5, 2.10, -0, 1E+2]", "-0", '{"a": [{"b": 1e999}]}', "9" * 5000],
    ids=lambda text: text[:20],
)
def test_numbers_keep_their_spelling_at_any_depth(tmp_path, answer):
    (path := tmp_path / "a.json").write_text(f'[{{"prompt": "q", "completion": {answer}}}]')
    assert texts(path) == [["q", answer]]


@pytest.mark.parametrize(
    "above",
    [
        "Shop questions\n",
        'Shop, "spring, 2024\nExported;today\n\n',
        "# columns: id,prompt,completion\n# version 2\n",
        "sep=;\n",
        "sep=;\nShop questions;\n;\n",
    ],
)
@pytest.mark.parametrize("header", ["question;answer", "front;back"])
def test_what_stands_above_a_header_is_not_read(tmp_path, above, header):
    (path := tmp_path / "a.csv").write_text(f"{above}{header}\nquestion?;a, b\nuser;answer\n")
    options = {"prompt_column": "front", "completion_column": "back"} if "front" in header else {}
    assert texts(path, **options) == [["question?", "a, b"], ["user", "answer"]]


def test_rows_under_a_title_keep_their_numbers(tmp_path):
    rows = [["Shop questions"], [], ["question", "answer"], ["q", "a"], ["q", None]]
    for path in (write_workbook(tmp_path / "a.xlsx", rows), write_table(tmp_path / "a.csv", rows)):
        with pytest.raises(LoraFfnError, match='row 5: "answer" is empty'):
            texts(path)


ROW = '{"prompt": "q", "completion": "a"}'
CHAT = json.dumps([user("q"), assistant("a")])


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
@pytest.mark.parametrize(
    "content",
    [
        f"[{ROW}, {ROW}]",
        f"[\n{ROW},\n{ROW}\n]\n",
        f"{ROW},\n{ROW},\n",
        f"{ROW}\n\ufeff{ROW}\n",
        json.dumps(json.loads(ROW), indent=2) * 2,
        f'{{"name": "shop", "authors": [{{"name": "x"}}], "pairs": [{ROW}, {ROW}]}}',
        f'{{\n"set": {{"tags": ["x"], "all": [{ROW}, {ROW}]}}}}',
        f'{{"test": [{ROW}], "train": [{ROW}, {ROW}]}}',
        f'{{"first": {ROW}, "second": {ROW}}}',
        f'{{"conversations": [{{"messages": {CHAT}}}, {{"messages": {CHAT}}}]}}',
        f"{CHAT}\n{CHAT}",
    ],
)
def test_json_rows_are_found_however_they_are_wrapped(tmp_path, name, content):
    (tmp_path / name).write_text(content, encoding="utf-8")
    assert texts(tmp_path / name) == [["q", "a"]] * 2


@pytest.mark.parametrize("content", [CHAT, f'{{"messages": {CHAT}, "tools": [{{"name": "f"}}]}}'])
def test_a_file_of_one_chat_is_one_row(tmp_path, content):
    (path := tmp_path / "a.json").write_text(content)
    assert texts(path) == [["q", "a"]]


def test_a_broken_first_line_can_be_skipped(tmp_path):
    (path := tmp_path / "a.jsonl").write_text(f'{{"prompt": "q",\n{ROW}\n')
    assert texts(path, skip_invalid=True) == [["q", "a"]]


def test_a_split_chooses_among_the_keys_of_a_json_file(tmp_path):
    (path := tmp_path / "a.json").write_text(f'{{"old": [{ROW}], "new": [{ROW}, {ROW}]}}')
    with pytest.raises(LoraFfnError, match=r'"old", "new".*--split'):
        texts(path)
    assert len(texts(path, split="new")) == 2
    with pytest.raises(LoraFfnError, match='"old", "new"'):
        texts(path, split="newer")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "Is there milk?,Yes.\nAnd tea?,No.\n", "no header"),
        ("a.json", f'{{"system": "Be brief.", "data": [{ROW}]}}', '"system" beside its rows'),
        ("a.json", f"[\n{ROW}\n  {ROW}]", "line 3, column 3"),
        ("a.json", f'{{"Definition": ["Add."], "Instances": [{ROW}]}}', '"Definition" beside its rows'),
        ("a.json", f"[{ROW},", "not valid JSON"),
    ],
)
def test_an_unclear_file_is_refused_with_its_cause(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(LoraFfnError, match=message):
        texts(tmp_path / name)


def test_a_json_array_may_be_larger_than_a_row(tmp_path, monkeypatch):
    monkeypatch.setattr(json_files, "MAX_ROW_CHARACTERS", 100)
    rows = [{"prompt": "q" * (i % 50 + 1), "completion": i} for i in range(200)]
    (path := tmp_path / "a.json").write_text(json.dumps({"pairs": rows}, indent=1))
    assert texts(path) == [[row["prompt"], str(row["completion"])] for row in rows]


def test_a_packed_row_over_the_limit_is_refused_without_unpacking_it(tmp_path):
    with gzip.open(tmp_path / "a.json.gz", "wb", compresslevel=1) as file:
        file.writelines([b'[{"text": "', *[b"x" * 10**6] * 100, b'"}]'])
    with zipfile.ZipFile(tmp_path / "a.xlsx", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("xl/sharedStrings.xml", b"<sst><si><t>" + b"x" * 10**8)
    for path in tmp_path.iterdir():
        tracemalloc.start()
        try:
            with pytest.raises(LoraFfnError, match="more than 8,000,000 characters"):
                texts(path)
            assert tracemalloc.get_traced_memory()[1] < 50e6
        finally:
            tracemalloc.stop()


@pytest.mark.parametrize("word", ["word ", "字字字字字"])
def test_a_line_too_large_for_a_row_is_read_whole(tmp_path, word):
    text = "title\n" + word * 1_800_000
    (path := tmp_path / "a.txt").write_text(text, encoding="utf-8")
    assert "".join(row.text for row in conversations(path)) == text


def test_workbook_numbers_are_rounded_as_a_spreadsheet_shows_them(tmp_path):
    cases = [(2.5, "0", "3"), (0.125, "0.00", "0.13"), (1.005, "0.00", "1.01"), (-2.5, "00", "-03")]
    cases += [(-0.001, "0.0", "0.0"), (0.00001, "General", "0.00001")]
    rows = [["question", "answer"], *(["q", value] for value, _, _ in cases)]
    path = write_workbook(tmp_path / "a.xlsx", rows, {f"B{i}": case[1] for i, case in enumerate(cases, 2)})
    assert [answer for _, answer in texts(path)] == [shown for _, _, shown in cases]


@pytest.mark.parametrize(("stored", "prompt"), [("", None), ("0", None), ("2", "Add\n\n2")])
def test_a_formula_needs_its_stored_result(tmp_path, stored, prompt):
    plain = write_workbook(tmp_path / "plain.xlsx", [["instruction", "input", "output"], ["Add", "=1+1", "a"]])
    with zipfile.ZipFile(plain) as source, zipfile.ZipFile(path := tmp_path / "a.xlsx", "w") as target:
        for name in source.namelist():
            target.writestr(name, re.sub(rb"<v ?/>|<v></v>", f"<v>{stored}</v>".encode(), source.read(name)))
    if prompt:
        assert texts(path) == [[prompt, "a"]]
    else:
        with pytest.raises(LoraFfnError, match='row 2: "input" holds a formula with no stored result'):
            texts(path)


@pytest.mark.parametrize("output", ["run", "runs/a", "."])
@pytest.mark.parametrize("record", ["run.json", "study.json"])
def test_a_run_among_the_data_is_not_data(tmp_path, output, record):
    (tmp_path / "a.jsonl").write_text(ROW)
    (folder := tmp_path / output).mkdir(parents=True, exist_ok=True)
    (folder / record).write_text('{"format_version": 1}')
    (folder / "metrics.jsonl").write_text('{"step": 1}')
    assert texts(tmp_path) == texts(tmp_path / "**" / "*.jsonl") == [["q", "a"]]


def test_settings_files_do_not_hide_a_folders_documents(tmp_path):
    for name in ("app.json", "theme.json"):
        (tmp_path / name).write_text('{"width": 80, "plugins": [{"id": 1}]}')
    (tmp_path / "a.md").write_text("A")
    with pytest.raises(LoraFfnError, match=r"To read the documents, pass --data .*\*\.md"):
        texts(tmp_path)
    (tmp_path / "b.md").write_text("B")
    assert [row.text for row in conversations(tmp_path)] == ["A", "B"]


def test_terminal_codes_in_an_error_are_spelt_out(monkeypatch, capsys, tmp_path):
    path = write_table(tmp_path / "a.csv", [["\x1b[31m", "\x1b[31m"], ["q", "a"]])
    monkeypatch.setattr(cli, "_dispatch", lambda _: texts(path))
    with pytest.raises(SystemExit):
        cli.main([])
    assert 'two columns are named "\\x1b[31m"' in capsys.readouterr().err


def test_a_merged_cell_belongs_to_each_of_its_rows_and_a_sheet_of_notes_is_passed_over(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Collected in spring."])
    sheet = workbook.create_sheet("Rows")
    for row in (["question", "answer", "system"], ["q", "a", "Be brief."], ["r", "b"], ["s", "c"]):
        sheet.append(row)
    sheet.merge_cells("C2:C3")
    workbook.save(path := tmp_path / "a.xlsx")
    assert texts(path) == [["Be brief.", "q", "a"], ["Be brief.", "r", "b"], ["s", "c"]]


def test_a_calls_arguments_keep_their_spelling(tmp_path):
    (template := tmp_path / "chat.jinja").write_text(
        "{{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
        "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    arguments = '{"price": 1.50, "grains": [1e5]}'
    rows = [{"messages": [user("q"), assistant("", tool_calls=[{"name": "f", "arguments": arguments}])]}]
    rows[0]["tools"] = '[{"name": "f", "parameters": {"default": 0.50}}]'
    data = prepared(rows, chat_template=template)
    ((context, reply),) = learned_runs(data.tokenizer, data.train[0])
    assert arguments in reply and '{"default": 0.5}' in context


def test_rows_with_an_author_and_content_are_no_chat(tmp_path):
    (path := tmp_path / "a.json").write_text(json.dumps([{"author": "Kim", "content": "q", "reply": "a"}] * 2))
    assert texts(path, prompt_column="content") == [["q", "a"]] * 2
