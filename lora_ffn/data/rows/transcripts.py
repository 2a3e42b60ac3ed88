"""Chats and tool calls that were written as one string."""

import re
from typing import Any

from lora_ffn.data.conversation import Message
from lora_ffn.data.rows.dialects import TRANSCRIPTS

# A label opens a turn only at the start or after a blank line.
_TURNS = [(re.compile(rf"(?:\A\s*|(?:\r?\n){{2,3}})({'|'.join(roles)}): ?"), roles) for roles in TRANSCRIPTS]
THINKING = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
_QUOTED_ARGUMENTS = re.compile(r"""("arguments":\s*)'(.*)'(\s*\}\s*)\Z""", re.DOTALL)
_END = re.compile(r" ?<\|endoftext\|>\s*\Z")


def transcript_turns(value: Any) -> list[Message] | None:
    """The messages of "Human: ... Assistant: ...", or None for any other value."""
    if not isinstance(value, str):
        return None
    splits = [(pattern.split(value), roles) for pattern, roles in _TURNS if pattern.match(value)]
    if not splits:
        return None
    pieces, roles = max(splits, key=lambda split: len(split[0]))
    turns: list[Message] = []
    for label, text in zip(pieces[1::2], pieces[2::2], strict=True):
        role, call = roles[label], ""
        if role == "assistant":
            text, _, call = _END.sub("", text).partition("<functioncall>")
        turns.append({"role": role, "content": text.rstrip() if call else text})
        if call:  # Glaive puts the arguments' JSON in single quotes
            unquoted = _QUOTED_ARGUMENTS.sub(lambda match: match[1] + match[2].replace("\\'", "'") + match[3], call)
            turns[-1]["tool_calls"] = unquoted
    return turns if len(turns) > 1 else None


def split_calls(value: Any) -> tuple[str, list[Any]]:
    """The reasoning that opens a message of calls, and the calls, which may stand in <tool_call> tags."""
    if not isinstance(value, str):
        return "", [value]
    thinking = THINKING.match(value)
    rest = value[thinking.end() :] if thinking else value
    tagged = [] if _TAGGED_CALL.sub("", rest).strip() else _TAGGED_CALL.findall(rest)
    return thinking[1].strip("\n") if thinking else "", tagged or [rest]
