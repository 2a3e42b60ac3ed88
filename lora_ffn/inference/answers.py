"""What of a reply is compared: its text without the reasoning, or its tool calls by name and parsed arguments."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from lora_ffn.errors import LoraFfnError

_REASONING_END = re.compile(r"</think>|</seed:think>|\[/THINK\]|<\|channel\|>final<\|message\|>")
# A name in front of its arguments, as Mistral, gpt-oss and DeepSeek write calls.
_NAME_FIRST = re.compile(
    r"(?:\[TOOL_CALLS\]|to=functions\.|<｜tool▁sep｜>(?=[\w.-]+\n))([\w.-]+)[^{]*$|([\w.-]+)<｜tool▁sep｜>$"
)
# Calls as tags, as Qwen3-Coder and GLM write them.
_TAGGED_CALL = re.compile(r"(?:<function=|<tool_call>)([\w.-]+)(.*?)(?:</function>|</tool_call>)", re.DOTALL)
_TAGGED_ARGUMENT = re.compile(
    r"(?:<parameter=|<arg_key>)([^<>]+)(?:>|</arg_key>\s*<arg_value>)(.*?)</(?:parameter|arg_value)>", re.DOTALL
)

Call = tuple[str, Any]


def final_text(reply: str) -> str:
    return _REASONING_END.split(reply)[-1].strip()


def answer_pattern(extract: str | None) -> re.Pattern[str] | None:
    try:
        return None if extract is None else re.compile(extract)
    except re.error as error:
        raise LoraFfnError(f"--extract {extract!r} is not a regular expression: {error}.") from None


def extracted(text: str, pattern: re.Pattern[str]) -> str | None:
    """The last match, or its first group that took part."""
    matches = list(pattern.finditer(text))
    if not matches:
        return None
    return next((group for group in matches[-1].groups() if group is not None), matches[-1][0]).strip()


def written_calls(text: str) -> list[Call]:
    """The tool calls in a reply as a chat template spells them."""
    tagged = [
        (name, {key: _parsed(value.strip()) for key, value in _TAGGED_ARGUMENT.findall(body)})
        for name, body in _TAGGED_CALL.findall(text)
    ]
    return tagged or list(_json_calls(text))


def _parsed(text: Any) -> Any:
    with suppress(ValueError, TypeError):
        return json.loads(text)
    return text


def _json_calls(text: str) -> Iterator[Call]:
    decoder, done, cursor = json.JSONDecoder(), 0, 0
    while (start := text.find("{", cursor)) >= 0:
        try:
            value, cursor = decoder.raw_decode(text, start)
        except ValueError:
            cursor = start + 1
            continue
        if named := _NAME_FIRST.search(text[done:start]):
            yield named[1] or named[2], value
        else:
            call = value["function"] if isinstance(value.get("function"), dict) else value
            if "name" in call or "tool_name" in call:
                yield (
                    call.get("name", call.get("tool_name")),
                    _parsed(call.get("arguments", call.get("parameters", {}))),
                )
        done = cursor
