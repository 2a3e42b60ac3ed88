"""Where each reply stands in a rendered chat. Positions come from rendering, never from searching for the reply."""

import re
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from typing import Any

from lora_ffn.data.chat.template import END_THINK, THINK, Template, mark
from lora_ffn.data.chat.tokens import shared_length
from lora_ffn.data.conversation import Message, Tools
from lora_ffn.data.values import MAX_RENDERED_CHARACTERS, MAX_ROW_CHARACTERS, TOO_LARGE, InvalidRow

# One example as text: context and learned text in turn, starting with context.
Draft = list[str]

MANY_REPLIES = 32  # past this, rendering all that precedes each reply costs too much
_ATOM = re.compile(r"<[^<>\s]*>|\[[^\[\]\s]*\]|.", re.DOTALL)  # a tag or a character
_NO_ROOM = (
    "a reply has reasoning that the chat template would delete. If the model can think, pass --chat-template-kwargs "
    "'{\"enable_thinking\": true}'; otherwise pass --drop-reasoning to train on the answers alone."
)


def split_reasoning(message: Message) -> tuple[str, str]:
    """A reply's reasoning, from its own field or from <think> tags, and its answer."""
    inline, closed, answer = (message["content"] or "").rpartition(END_THINK)
    reasoning = message.get("reasoning_content") or inline.strip().removeprefix(THINK)
    return reasoning.strip(), answer.lstrip("\n") if closed else answer


def draft_chat(template: Template, messages: list[Message], tools: Tools, turns: list[int]) -> list[Draft]:
    """The replies at `turns`, as examples. A reply joins the previous example if its context continues that example."""
    if len(turns) > MANY_REPLIES:
        with suppress(InvalidRow):  # the template may refuse a shortened chat and yet take the real one
            if draft := _appended(template, messages, tools, turns):
                return [draft]
    drafts: list[Draft] = []
    written, rendered = "", 0
    for turn in turns:
        context, reply = context_and_reply(template, messages[:turn], messages[turn], tools)
        if drafts and context.startswith(written):
            drafts[-1] += [context[len(written) :], reply]
        else:
            drafts.append([context, reply])
        written = context + reply
        if len(written) > MAX_ROW_CHARACTERS:
            raise InvalidRow(TOO_LARGE)
        if (rendered := rendered + len(written)) > MAX_RENDERED_CHARACTERS:
            raise InvalidRow(f"its replies' contexts add up to over {MAX_RENDERED_CHARACTERS:,} characters. Split it.")
    return drafts


def _appended(template: Template, messages: list[Message], tools: Tools, turns: list[int]) -> Draft | None:
    """The chat as one example, in time linear in its length, or None unless the template only ever appends to it.

    Each reply is rendered after the chat's opening and the previous reply alone. At each doubling, and at the end,
    the text so far must be what the template makes of the real chat.
    """
    opening = messages[: turns[0]]
    draft = list(context_and_reply(template, opening, messages[turns[0]], tools))
    for count, (previous, turn) in enumerate(pairwise(turns), 2):
        context, reply = context_and_reply(template, opening + messages[previous:turn], messages[turn], tools)
        if not context.startswith(written := draft[0] + draft[-1]):
            return None
        draft += [context[len(written) :], reply]
        if count.bit_count() == 1 or turn == turns[-1]:
            context, reply = context_and_reply(template, messages[:turn], messages[turn], tools)
            if (context, reply) != ("".join(draft[:-1]), draft[-1]) or len(context + reply) > MAX_ROW_CHARACTERS:
                return None
    return draft


def contexts_and_replies(drafts: list[Draft]) -> Iterator[tuple[str, str]]:
    """Each reply in order, with the context that is new since the last one of its example."""
    return (pair for draft in drafts for pair in zip(draft[::2], draft[1::2], strict=False))


def context_and_reply(template: Template, history: list[Message], message: Message, tools: Tools) -> tuple[str, str]:
    """The prompt that inference renders for `history`, and what the model must write after it, through its stop."""
    context = template.render(history, tools, prompt=True)
    whole = template.render([*history, message], tools)
    reasoning = split_reasoning(message)[0]
    if whole.startswith(context):
        reply, unmatched = whole[len(context) :], ""
    else:
        reply, unmatched = _realign(template, history, message, tools)
    if context[-20:].rstrip().endswith(THINK) and THINK in template.source(tools):
        if END_THINK not in reply:  # the prompt opens the block, and the template deleted the rest of it
            reply = f"{reasoning}\n{END_THINK}\n\n" + reply.lstrip("\n")
    elif reasoning and unmatched.strip():
        raise InvalidRow(_NO_ROOM)
    elif reasoning and END_THINK not in reply and reasoning not in reply:
        if END_THINK not in template.source(tools) or context[-20:].rstrip().endswith(END_THINK):
            raise InvalidRow(_NO_ROOM)
        reply = f"{THINK}\n{reasoning}\n{END_THINK}\n\n" + reply.lstrip("\n")
    if reasoning not in reply:
        raise InvalidRow(_NO_ROOM)

    ending = template.call_ending if "tool_calls" in message else template.ending
    if not ending.written:
        return context, reply.rstrip("\n") + ending.stop
    reply = reply.removesuffix(ending.trailer)
    return context, reply if reply.endswith(ending.stop) else reply.rstrip().removesuffix(ending.stop) + ending.stop


def _realign(template: Template, history: list[Message], message: Message, tools: Tools) -> tuple[str, str]:
    """The reply where the prompt is no prefix of the chat, and the end of the prompt that the chat lacks.

    Only what follows the previous message is compared, which sets aside any rewriting of earlier turns.
    """
    marked = [*history[:-1], history[-1] | {"content": mark("previous")}]
    _, found, opening = template.render(marked, tools, prompt=True).rpartition(mark("previous"))
    _, found_again, turn = template.render([*marked, message], tools).rpartition(mark("previous"))
    if not (found and found_again):
        raise InvalidRow(f"the chat template drops a {history[-1]['role']} message. Pass another with --chat-template.")
    atoms = _ATOM.findall(opening)
    shared = len("".join(atoms[: shared_length(atoms, (atom[0] for atom in _ATOM.finditer(turn)))]))
    return turn[shared:], opening[shared:]


def outline(messages: list[Message], tools: Tools, turns: list[int]) -> tuple[Any, ...]:
    """Equal for chats that `check_nothing_dropped` cannot tell apart."""
    shape = [(m["role"], bool(m["content"]), len(m.get("tool_calls", ())), "thinking" in m) for m in messages]
    return bool(tools), *turns, *shape


def check_nothing_dropped(template: Template, messages: list[Message], tools: Tools, turns: list[int]) -> None:
    """Render the chat with a mark in place of each text, and refuse it if the template loses one."""
    marked, expected = [], {}
    for i, original in enumerate(messages):
        message = dict(original)
        if message["content"]:
            message["content"] = mark(i)
            expected[mark(i)] = i, f"the {message['role']} text"
        if "tool_calls" in message:
            message["tool_calls"] = [_renamed(call, mark(f"{i}c{j}")) for j, call in enumerate(message["tool_calls"])]
            expected |= {call["function"]["name"]: (i, "a tool call") for call in message["tool_calls"]}
        marked.append(message)
    if tools:
        tools = [_renamed(tool, mark("tools")) for tool in tools]
        expected[mark("tools")] = -1, 'the list of "tools"'
    rendered = list(contexts_and_replies(draft_chat(template, marked, tools, turns)))
    for word, (i, what) in expected.items():
        context, reply = rendered[number := bisect_left(turns, i)]
        if word not in (reply if turns[number] == i else context):
            where = f" (message {i + 1})" if i >= 0 else ""
            raise InvalidRow(
                f"the chat template would drop {what}{where}. Remove it, or pass a --chat-template that prints it."
            )


def _renamed(item: dict[str, Any], name: str) -> dict[str, Any]:
    return item | {"function": item["function"] | {"name": name}}
