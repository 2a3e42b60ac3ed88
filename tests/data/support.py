"""Short ways to write rows, and to read back what was prepared from them."""

import json

from lora_ffn.config.data import DataOptions
from lora_ffn.data.prepare import prepare, read_conversations
from lora_ffn.data.rows.shapes import to_conversations
from lora_ffn.data.values import LeftOut
from tests.tiny import tiny_tokenizer


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def system(content):
    return {"role": "system", "content": content}


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return path


def conversations(source, **options):
    if isinstance(source, list) and isinstance(source[0], dict):
        return list(read_conversations(DataOptions(**options), source))
    return list(read_conversations(DataOptions(data=source, **options)))


def read_row(row, **options):
    """The row's conversations. If it has none, why not is raised."""
    found = to_conversations(row, DataOptions(**options))
    if kept := [item for item in found if not isinstance(item, LeftOut)]:
        return kept
    raise found[0]


def texts(source, **options):
    """Each row's message texts."""
    return [[message["content"] for message in row.messages] for row in conversations(source, **options)]


def prepared(source, tokenizer=None, context_length=512, eval_rows=None, **options):
    rows, options = (source, options) if isinstance(source, list) else (None, options | {"data": source})
    config = DataOptions(**{"eval_fraction": 0} | options)
    tokenizer = tokenizer or tiny_tokenizer()
    return prepare(config, tokenizer, context_length=context_length, rows=rows, eval_rows=eval_rows)


def learned_runs(tokenizer, examples):
    """(everything before it, the learned text) for each run of labels."""
    runs = []
    for example in examples:
        start = None
        for i, label in enumerate([*example.labels, -100]):
            if label != -100 and start is None:
                start = i
            elif label == -100 and start is not None:
                runs.append((tokenizer.decode(example.input_ids[:start]), tokenizer.decode(example.labels[start:i])))
                start = None
    return runs


def learned(data, row=0):
    return [text for _, text in learned_runs(data.tokenizer, data.train[row])]
