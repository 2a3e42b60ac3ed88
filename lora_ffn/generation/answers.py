"""What of a reply is compared: its text without the reasoning, or its tool calls by name and parsed arguments."""

import json
import re
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from typing import Any

from lora_ffn.data.chat.replies import context_and_reply
from lora_ffn.data.chat.template import Template, mark
from lora_ffn.data.values import InvalidRow
from lora_ffn.errors import LoraFfnError

# Replies may hold these as text, which a template passes on without knowing them.
_REASONING_END = re.compile(r"</think>|</seed:think>|\[/THINK\]|<\|channel\|>final<\|message\|>")
_TAG = re.compile(r"<[^<>\s]*>|\[[^\[\]\s]*\]")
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


def answer_reader(template: Template) -> Callable[[str], str]:
    """A function from a reply to its answer. The markup around both is learned by rendering marked replies."""
    question = [{"role": "user", "content": mark("question")}]
    answer = {"role": "assistant", "content": mark("answer")}
    function = {"name": mark("call"), "arguments": {}}
    call = {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": "call00001", "type": "function", "function": function}],
    }

    def around_reasoning(reply: dict[str, Any]) -> tuple[str, str]:
        with suppress(InvalidRow):
            whole = template.render([*question, template.adapt(reply | {"reasoning_content": mark("reasoning")})])
            before, _, after = whole.partition(mark("reasoning"))
            return before.removeprefix(template.render(question, prompt=True)), after
        return "", ""

    plain = context_and_reply(template, question, answer, None)[1].removesuffix(template.ending.stop)
    opening, _, closing = (part.strip() for part in plain.partition(mark("answer")))
    start, after = around_reasoning(answer)
    end = after.partition(mark("answer"))[0].strip()
    if not end and (tag := _TAG.search(around_reasoning(call)[1])):  # some print reasoning only before a call
        end = tag[0]
    if opening and end.endswith(opening) and end != opening:
        # Reasoning is a message of its own, as in gpt-oss. Other messages end alike, so its header must be there too.
        reasoning = rf"{_loosely(start)}.*?{_loosely(end.removesuffix(opening))}"
    else:
        reasoning = rf".*?{_loosely(end)}" if end else ""
    markup = re.compile(rf"\A\s*(?:{reasoning})?\s*(?:{_loosely(opening)})?", re.DOTALL)
    return lambda reply: _REASONING_END.split(markup.sub("", reply))[-1].strip().removesuffix(closing).strip()


def _loosely(markup: str) -> str:
    """A pattern for it with any white space, or none, where it has some."""
    return r"\s*".join(map(re.escape, markup.split()))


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


def written_calls(text: str, strings: Container[tuple[str, str]] = ()) -> list[Call]:
    """The tool calls in a reply as a chat template spells them.

    Tags do not tell 12 from "12", so `strings` names the arguments that are text, each with its function.
    """

    def argument(name: str, key: str, value: str) -> Any:
        return value.removeprefix("\n").removesuffix("\n") if (name, key) in strings else _parsed(value.strip())

    tagged = [
        (name, {key: argument(name, key, value) for key, value in _TAGGED_ARGUMENT.findall(body)})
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
