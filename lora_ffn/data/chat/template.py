"""Run a chat template, unedited, and learn its conventions by rendering marked messages."""

import json
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from itertools import product
from typing import Any

from lora_ffn.config.data import FormatOptions
from lora_ffn.data.chat.tokens import Encoder, shared_length
from lora_ffn.data.conversation import Message, Tools
from lora_ffn.data.rows.transcripts import THINKING
from lora_ffn.data.values import InvalidRow, dump_json
from lora_ffn.errors import LoraFfnError

THINK, END_THINK = "<think>", "</think>"
RESERVED = ("messages", "tools", "add_generation_prompt")


def mark(name: object) -> str:
    """A word that no template holds or changes."""
    return f"zqx{name}xqz"


_QUESTION = {"role": "user", "content": mark("question")}
_ANSWER = {"role": "assistant", "content": mark("answer")}
_FUNCTION = {"name": mark("call"), "arguments": {"x": mark("argument")}}
_CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "call00001", "type": "function", "function": _FUNCTION}],
}
_RESULT = {"role": "tool", "content": mark("result"), "tool_call_id": "call00001", "name": mark("call")}


@dataclass(frozen=True)
class Ending:
    """How a reply ends."""

    stop: str
    """The token that ends the turn."""
    trailer: str = ""
    """What the template writes after it, which the model never generates."""
    written: bool = True
    """False if the template leaves the token to the next turn, or has none."""


class Template:
    def __init__(self, tokenizer: Any, encoder: Encoder, options: FormatOptions) -> None:
        self._tokenizer, self._encoder = tokenizer, encoder
        arguments = options.chat_template_kwargs or {}
        if clash := [name for name in RESERVED if name in arguments]:
            raise LoraFfnError(f'--chat-template-kwargs cannot set "{clash[0]}". It comes from the data.')
        try:
            day = date.fromisoformat(options.template_date) if options.template_date else date.today()
        except ValueError as error:
            raise LoraFfnError(f"--template-date {options.template_date} is not a date: {error}.") from None
        self._variables = {"documents": None, "strftime_now": day.strftime, **tokenizer.special_tokens_map, **arguments}
        self._compiled: dict[bool, Any] = {}

    def source(self, tools: Tools = None) -> str:
        return self._tokenizer.get_chat_template(tools=tools)

    def render(self, messages: list[Message], tools: Tools = None, *, prompt: bool = False) -> str:
        """What `apply_chat_template` gives for adapted messages, without its copies of them on every call."""
        if bool(tools) not in self._compiled:
            self._compiled[bool(tools)] = self._compile(tools)
        try:
            template = self._compiled[bool(tools)]
            tools = tools and json.loads(json.dumps(tools))  # a server parses their numbers, and prints 0.5 for 0.50
            return template.render(self._variables, messages=messages, tools=tools, add_generation_prompt=prompt)
        except Exception as error:  # a template is a program, and can raise anything
            cause = str(error).rstrip(".")
            raise InvalidRow(f"the chat template refuses it: {cause}. Change it, or pass --chat-template.") from None

    def _compile(self, tools: Tools) -> Any:
        from jinja2 import TemplateSyntaxError
        from transformers.utils.chat_template_utils import _compile_jinja_template

        try:
            template = _compile_jinja_template(self.source(tools))
        except TemplateSyntaxError as error:
            raise LoraFfnError(f"The chat template has an error on line {error.lineno}: {error.message}") from None
        template.environment.filters["tojson"] = dump_json  # the same text, except that an argument 1.50 stays so
        return template

    def adapt(self, message: Message) -> Message:
        """A message in the form that this template reads."""
        inline = message["role"] == "assistant" and "reasoning_content" not in message
        if inline and (thinking := THINKING.match(message["content"])) and self._reads_reasoning:
            answer = message["content"][thinking.end() :].lstrip("\n")
            message = message | {"reasoning_content": thinking[1].strip("\n"), "content": answer}
        if "reasoning_content" in message:
            message = message | {"thinking": message["reasoning_content"]}
        return _in_dialect(message, *self._dialect) if "tool_calls" in message else message

    @cached_property
    def _reads_reasoning(self) -> bool:
        """Such a template writes its own think block, and may put it in front of one that is in the text."""
        reply = _ANSWER | dict.fromkeys(("reasoning_content", "thinking"), mark("reasoning"))
        return mark("reasoning") in self._probe([_QUESTION, reply])

    @cached_property
    def _dialect(self) -> tuple[bool, bool]:
        """Whether tool arguments must be a string, and whether a call without text must have null content."""
        for dialect in product((False, True), (False, True)):
            text = self._probe([_QUESTION, _in_dialect(_CALL, *dialect)])
            if mark("call") in text and mark("argument") in text and "{'x'" not in text:
                return dialect
        return False, False

    def _probe(self, messages: list[Message]) -> str:
        try:
            return self.render(messages)
        except InvalidRow:
            return ""

    @cached_property
    def ending(self) -> Ending:
        """How a reply without tool calls ends."""
        try:
            _, found, last = self.render([_QUESTION, _ANSWER]).rpartition(mark("answer"))
        except InvalidRow as error:
            raise LoraFfnError(f"Even for one question and its answer, {error}") from None
        if not found:
            raise LoraFfnError("The chat template does not print text replies. Pass another with --chat-template.")
        opening = self._probe([_QUESTION]).rpartition(mark("question"))[2]
        if last == opening and (first := self._encoder.added.search(last)):  # any next header is not the reply's
            return Ending(first[0], last[first.end() :])
        following = self._probe([_QUESTION, _ANSWER, {"role": "user", "content": mark("next")}])
        return self._ending(last, following.partition(mark("answer"))[2].partition(mark("next"))[0])

    @cached_property
    def call_ending(self) -> Ending:
        """How a reply with tool calls ends: as the others do, unless the template has a token for it."""
        call = self.adapt(_CALL)
        last = self._probe([_QUESTION, call]).partition(mark("argument"))[2]
        if not last or (self.ending.written and self.ending.stop in last):
            return self.ending
        following = self._probe([_QUESTION, call, _RESULT]).partition(mark("argument"))[2].partition(mark("result"))[0]
        if not self.ending.written:
            return self._ending("", following.removeprefix(last.rstrip()))
        tokens = list(self._encoder.added.finditer(last))
        if tokens and not last[tokens[-1].end() :].strip():
            return Ending(tokens[-1][0], last[tokens[-1].end() :])
        return Ending(self.ending.stop, written=False)

    def _ending(self, last: str, following: str) -> Ending:
        """From the text after a reply when it is the last message, and when another follows."""
        eos = self._tokenizer.eos_token
        if tokens := list(self._encoder.added.finditer(last)):
            # What comes only after the last message closes the chat, not the turn (Phi's EOS).
            own = [token for token in tokens if token.end() <= shared_length(last, following)] or tokens[:1]
            stop = next((token for token in own if token[0] == eos), own[-1])
            return Ending(stop[0], last[stop.end() :])
        if opener := self._encoder.added.match(following.lstrip()):  # GLM stops at the next speaker's token
            return Ending(opener[0], written=False)
        if eos is None:
            raise LoraFfnError("The tokenizer has no EOS token, so the tuned model could never stop. Set one.")
        return Ending(eos, written=False)


def _in_dialect(message: Message, as_string: bool, null_content: bool) -> Message:
    calls = message["tool_calls"]
    if as_string:
        texts = [dump_json(call["function"]["arguments"]) for call in calls]
        calls = [c | {"function": c["function"] | {"arguments": text}} for c, text in zip(calls, texts, strict=True)]
    return message | {"tool_calls": calls, "content": message["content"] or (None if null_content else "")}
