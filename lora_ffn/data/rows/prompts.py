"""Prompts to sample replies to, with the row's columns for a reward to read."""

import json
from dataclasses import replace

from lora_ffn.config.data import FormatOptions
from lora_ffn.data.conversation import Conversation
from lora_ffn.data.rows.row import Row
from lora_ffn.data.rows.shapes import read_reply
from lora_ffn.data.values import InvalidRow, Unreadable


def read_prompt(row: Row, options: FormatOptions) -> Conversation:
    """A reply that the row has is kept as its last message, for reference. No column counts as unused."""
    found = read_reply(row, options, need_replies=False)
    prompt = found.prompt
    if not any(message["content"].strip() for message in prompt if message["role"] == "user"):
        raise InvalidRow("it has no question to answer. Add one.")
    readable = {name: value for name, value in row.fields.items() if not isinstance(value, Unreadable)}
    columns = json.loads(json.dumps(readable, default=str))  # a date becomes its text
    return replace(found.judged_from(len(prompt)), columns=columns, unused=())
