"""Split a reply into its text and its tool calls."""

import re
from contextlib import suppress
from typing import Any

from lora_ffn.data.chat.format import ChatFormat
from lora_ffn.data.chat.replies import context_and_reply
from lora_ffn.data.chat.template import mark
from lora_ffn.data.values import InvalidRow
from lora_ffn.generation.answers import Call, answer_reader, written_calls

_FIRST_MARK = re.compile(r"<[^<>\s]*>|\[[^\[\]\s{]*\]|\S")
_ARGUMENTS = {"text": mark("argument"), "count": 2}
_TOOL = {
    "name": mark("call"),
    "description": "A tool.",
    "parameters": {
        "type": "object",
        "properties": {
            "text": {"type": "string", "description": "Text."},
            "count": {"type": "integer", "description": "A count."},
        },
        "required": ["text", "count"],
    },
}


class CallReader:
    """How one template spells calls, learned by rendering one."""

    def __init__(self, chat: ChatFormat) -> None:
        template = chat.template
        self._answer = answer_reader(template)
        self.openings: list[str] = []
        """What a call may begin with. Empty if the template has no calls, or spells them in a way that is not known."""
        call = {"id": "call00001", "type": "function", "function": {"name": mark("call"), "arguments": _ARGUMENTS}}
        message = template.adapt({"role": "assistant", "content": "", "tool_calls": [call]})
        question, tools = [{"role": "user", "content": mark("question")}], [{"type": "function", "function": _TOOL}]
        with suppress(InvalidRow):
            reply = self._answer(context_and_reply(template, question, message, tools)[1])
            if written_calls(reply) == [(mark("call"), _ARGUMENTS)] and (first := _FIRST_MARK.match(reply)):
                self.openings = [reply.partition(mark("call"))[0] if first[0].isalnum() else first[0], "{"]

    def split(self, reply: str, tools: list[dict[str, Any]]) -> tuple[str, list[Call]]:
        """The text before the calls, and the calls. JSON that calls none of the `tools` stays text."""
        functions = {tool["function"]["name"]: tool["function"] for tool in tools}
        strings = {(name, key) for name, function in functions.items() for key in _string_parameters(function)}
        calls = written_calls(answer := self._answer(reply), strings)
        if not calls or not all(isinstance(n, str) and n in functions and isinstance(a, dict) for n, a in calls):
            return reply, []
        start = min((answer.index(opening) for opening in self.openings if opening in answer), default=0)
        return reply[: reply.rindex(answer) + start].rstrip(), calls


def _string_parameters(function: dict[str, Any]) -> list[str]:
    with suppress(AttributeError, KeyError, TypeError):  # a schema is the client's, and may have any shape
        properties = function["parameters"]["properties"]
        return [key for key, schema in properties.items() if schema.get("type") in ("string", ["string", "null"])]
    return []
