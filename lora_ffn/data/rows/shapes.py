"""A row to conversations. Each row's shape is recognised from that row alone."""

from collections.abc import Callable, Iterator
from typing import Any

from lora_ffn.config.data import FormatOptions
from lora_ffn.data.columns import (
    CHATS,
    EVIDENCE,
    HISTORIES,
    INPUTS,
    MEDIA,
    METADATA,
    PROMPTS,
    REASONINGS,
    REPLIES,
    SYSTEMS,
    TOOLS,
    plain_name,
)
from lora_ffn.data.conversation import Conversation, Message, with_system
from lora_ffn.data.rows.feedback import LABELLED_BAD, UNANSWERED, check_feedback, kind_of, refuse_pairs
from lora_ffn.data.rows.keys import by_name, structure
from lora_ffn.data.rows.messages import is_message, looks_like_messages, looks_like_parts, read_messages
from lora_ffn.data.rows.nested import LISTS, answer_spans, unnest
from lora_ffn.data.rows.pretokenized import LABELS, MASKS, read_example
from lora_ffn.data.rows.row import Row, named_columns, template_parts
from lora_ffn.data.rows.tools import looks_like_calls, read_tools
from lora_ffn.data.rows.transcripts import transcript_turns
from lora_ffn.data.values import MAX_ROW_CHARACTERS, TOO_LARGE, InvalidRow, LeftOut, as_json, as_text, descendants
from lora_ffn.errors import LoraFfnError

_AS_JSON = 'To learn it as JSON text, make that text the "content" of an assistant message.'

Reader = Callable[[Row, FormatOptions], Conversation]


class EmptyReply(InvalidRow):
    pass


def check_columns(options: FormatOptions) -> None:
    """Refuse options that no row could satisfy."""
    if options.prompt_column and options.prompt_template:
        raise LoraFfnError("Pass --prompt-column or --prompt-template, not both.")
    if options.text_column and (options.prompt_column or options.prompt_template or options.completion_column):
        raise LoraFfnError("--text-column is for plain text. It cannot go with a prompt or a completion column.")
    if options.prompt_column and plain_name(options.prompt_column) == plain_name(options.completion_column):
        raise LoraFfnError(f'--prompt-column and --completion-column are both "{options.prompt_column}". Change one.')
    if options.prompt_template:
        template_parts(options.prompt_template)


def to_conversations(fields: Any, options: FormatOptions, read: Reader | None = None) -> list[Conversation | LeftOut]:
    """Each example in a row, or why it is not learned. `options.system` must hold the text of any system file."""
    conversations: list[Conversation | LeftOut] = []
    for row, own_options in flat_rows(fields, options):
        try:
            conversations.append((read or read_reply)(row, own_options))
        except LeftOut as reason:
            conversations.append(reason)
    return conversations or [LeftOut(UNANSWERED)]


def flat_rows(fields: Any, options: FormatOptions) -> Iterator[tuple[Row, FormatOptions]]:
    """The rows in a row, which is mostly itself alone, each with the options that apply to it."""
    if isinstance(fields, InvalidRow):
        raise fields
    if isinstance(fields, list) and looks_like_messages(fields):
        fields = {"messages": fields}
    if not isinstance(fields, dict):
        raise InvalidRow('it must be an object with named fields, such as {"prompt": "...", "completion": "..."}.')
    outer = Row(fields, named_columns(options))
    return ((row, _options_inside(outer, row, options)) for row in unnest(outer, options.prompt_template))


def _options_inside(outer: Row, row: Row, options: FormatOptions) -> FormatOptions:
    """To name a column that holds rows is to ask for those rows."""
    if row is outer:
        return options
    named = {"prompt_column": options.prompt_column, "completion_column": options.completion_column}
    opened = [option for option, name in named.items() if name and outer.has(name) and not row.has(name)]
    return options.replace(**dict.fromkeys(opened)) if opened else options


def read_reply(row: Row, options: FormatOptions, need_replies: bool = True) -> Conversation:
    """A row of supervised data. Without `need_replies`, it may be a prompt alone, and plain text is a prompt."""
    messages: list[Message] = []
    text = example = None
    if options.text_column:
        text = _required(*row.pick(options.text_column, "--text-column"))
    elif _is_pretokenized(row):
        if not need_replies:
            raise InvalidRow('"input_ids" holds tokens, and a prompt must be text.')
        example = read_example(row, learn_all=options.learn == "all")
    elif not row.named and "text" in row.names and not row.among(CHATS + PROMPTS + INPUTS + REPLIES):
        if any(name not in ("text", *METADATA) for name in row.names):
            raise row.unclear('"text" could be a prompt or a document.')
        text = _required(row.names["text"], row.take(row.names["text"]))
    else:
        if need_replies:
            if not options.completion_column:
                refuse_pairs(row.spare())
            row.used.update(check_feedback(row.spare(), options.completion_column))
        return read_chat(row, options, need_replies)
    if need_replies:  # a document's label or score is no judgement of a reply
        marks = {k: v for k, v in row.spare().items() if example or "switch" in kind_of(k)}
        row.used.update(check_feedback(marks, "text"))
    if text is not None and not need_replies:
        messages, text = with_system([{"role": "user", "content": text}], options.system), None
    return _within_limit(Conversation(messages, None, text, example, row.unused()))


def read_chat(row: Row, options: FormatOptions, need_replies: bool = True) -> Conversation:
    """A row's messages and tools, whatever its feedback says of them."""
    messages = _chat(row, options, need_replies)
    tools = next((read_tools(row.take(name), name) for name in _tool_columns(row)), None)
    return _within_limit(Conversation(messages, tools, unused=row.unused()))


def _within_limit(found: Conversation) -> Conversation:
    if len(found.text or "") + sum(len(m["content"]) for m in found.messages) > MAX_ROW_CHARACTERS:
        raise InvalidRow(TOO_LARGE)
    return found


def refuse_media(row: Row) -> None:
    if media := row.holding(MEDIA):
        raise InvalidRow(f'"{media[0]}" holds images, audio or video. Only text can be trained on: remove the column.')


def _is_pretokenized(row: Row) -> bool:
    if "input_ids" not in row.names or row.named:
        return False
    words = row.filled(CHATS + REPLIES)
    if words and (marks := row.filled(LABELS + MASKS)):
        raise InvalidRow(f'both "{words[0]}" and "input_ids" with "{marks[0]}" could be learned. Remove one of them.')
    return not words


def _tool_columns(row: Row) -> list[str]:
    """Gemini's toolConfig holds only settings."""
    return [
        n for n in row.filled(TOOLS) if row.key(n) != "tool_config" or by_name(structure(row.fields[n])).get("tools")
    ]


def _required(name: str, value: Any) -> str:
    if not (text := as_text(value, name)).strip():
        raise InvalidRow(f'"{name}" is empty. Fill it in.')
    return text


def _chat(row: Row, options: FormatOptions, need_replies: bool) -> list[Message]:
    named = options.prompt_column or options.prompt_template or options.completion_column
    if not named:
        refuse_media(row)
    if row.holding(("chat_template_kwargs",)):
        raise InvalidRow('"chat_template_kwargs" cannot be set by row. Remove it, and pass --chat-template-kwargs.')
    if not named and (field := _chat_column(row)):
        messages = read_messages(row.take(field), field, row.findings)
        if messages[-1]["role"] != "assistant" and row.filled(REPLIES):  # the chat is the prompt of that reply
            field, messages = _pair(row, options, need_replies)
    else:
        field, messages = _pair(row, options, need_replies)
    chat = with_system(messages, _system(row, messages, field) or options.system)
    if need_replies:
        turns = Conversation(messages).learned_turns
        if row.findings.labelled_bad and (not turns or options.learn == "all"):
            raise LeftOut(LABELLED_BAD)
        _check_replies(messages, turns, field)
        if turns[0] == 0 and chat is messages:
            raise InvalidRow(
                f'"{field}" opens with a reply to no question. Give it "weight": 0, '
                "or put a question or a system prompt (--system) before it."
            )
    return chat


def _chat_column(row: Row) -> str | None:
    """The column named like a chat or, in a row with no reply, the only one that holds a chat."""
    chats = row.filled(CHATS)
    if len(chats) == 1 and row.key(chats[0]) == "contents" and not looks_like_messages(row.fields[chats[0]]):
        return None  # only Gemini means a chat by that name
    if chats:
        return chats[0] if len(chats) == 1 else row.only(CHATS, "chat")
    if row.among((*REPLIES, "answers")):
        return None
    found = [name for name, value in row.spare().items() if looks_like_messages(value)]
    alone = len(found) == 1 and row.filled(PROMPTS + INPUTS) in ([], found)
    return found[0] if alone and row.key(found[0]) not in HISTORIES + SYSTEMS else None


def _system(row: Row, messages: list[Message], field: str) -> str | None:
    names = row.holding(SYSTEMS)
    if not names and not row.named and row.names.get("input") in row.used and not row.among(PROMPTS):
        names = row.filled(("instructions",))  # of OpenAI's Responses
    if not names:
        return None
    value = structure(row.fields[names[0]])
    if looks_like_messages(value) or looks_like_parts(value) or "parts" in by_name(value):
        row.take(names[0])
        wrapped = value if looks_like_messages(value) else {"role": "system", "content": value}
        text = "\n\n".join(message["content"] for message in read_messages(wrapped, names[0], row.findings))
    else:
        text = row.text(names[0])
        if field in row.fields and transcript_turns(row.fields[field]):
            text = text.removeprefix("SYSTEM: ")
    if messages[0]["role"] == "system" and messages[0]["content"] != text:
        raise InvalidRow(f'"{names[0]}" and "{field}" hold different system prompts. Keep one.')
    return text


def _check_replies(messages: list[Message], turns: list[int], field: str) -> None:
    if not turns:
        raise InvalidRow(f'"{field}" has no assistant reply to learn. Add one.')
    for i, message in enumerate(messages[: turns[-1] + 1]):
        needed = message["role"] == "user" or (message["role"] == "assistant" and message.get("weight", 1))
        if needed and not message["content"].strip() and "tool_calls" not in message:
            fault = InvalidRow if message["role"] == "user" else EmptyReply
            raise fault(f'"{field}[{i}]", from the {message["role"]}, has an empty "content". Fill it in.')


def _pair(row: Row, options: FormatOptions, need_replies: bool) -> tuple[str, list[Message]]:
    """The reply's column, and the messages of a row that keeps prompt and reply apart."""
    has_prompt = bool(options.prompt_column or options.prompt_template or row.filled(PROMPTS + INPUTS[1:] + CHATS))
    try:
        name, reply = _reply(row, options, has_prompt)
    except (InvalidRow, LeftOut):
        if need_replies:
            raise
        return "prompt", _history(row) + _prompt(row, options)
    if reply[0]["role"] not in ("system", "user"):
        messages = _history(row) + _prompt(row, options) + reply
    elif has_prompt and (options.prompt_column or options.prompt_template or plain_name(name) in REPLIES):
        messages = _with_its_prompt(name, reply, _prompt(row, options))
    else:  # the column holds the whole chat
        messages = reply
    for column in row.filled(REASONINGS)[:1]:
        last = messages[-1] if reply[0]["role"] != "assistant" else reply[0]
        switch = str(row.fields[column]).lower() in ("on", "off", "true", "false")
        if last["role"] == "assistant" and "reasoning_content" not in last and not switch:
            last["reasoning_content"] = _text(row, column, row.take(column))
    return name, messages


def _with_its_prompt(name: str, chat: list[Message], prompt: list[Message]) -> list[Message]:
    """A chat in the reply's column must repeat the prompt, or one of the two would be lost."""
    said = {message["content"].strip() for message in chat}
    if any(message["content"].strip() not in said for message in prompt):
        raise InvalidRow(f'"{name}" holds a whole chat, but not the row\'s prompt. Remove one of the two. {_AS_JSON}')
    return chat


def _reply(row: Row, options: FormatOptions, has_prompt: bool) -> tuple[str, list[Message]]:
    if options.completion_column:
        name, value = row.pick(options.completion_column, "--completion-column")
    else:
        name = row.only(REPLIES if row.among(REPLIES) else (*REPLIES, "answers", "tool_calls"), "reply")
        value = row.take(name)
    held, key = structure(value), row.key(name)
    message: Message = {"role": "assistant"}
    if calls := [column for column in row.holding(("tool_calls",)) if column != name]:
        message |= {"content": value, "tool_calls": row.take(calls[0])}
    elif looks_like_messages(held) or ((not has_prompt or key not in REPLIES) and transcript_turns(value)):
        asked_in_text = has_prompt and not any(
            map(looks_like_messages, map(row.fields.get, row.among(PROMPTS + CHATS)))
        )
        if isinstance(held, dict) and key in REPLIES and asked_in_text and not {"role", "content"} <= held.keys():
            raise InvalidRow(f'"{name}" could be a message or a JSON answer. Put a message in a list. {_AS_JSON}')
        return name, read_messages(value, name, row.findings)
    elif not isinstance(held, list | dict):
        return name, [message | {"content": _required(name, value)}]
    elif key == "tool_calls" or (looks_like_calls(held) and row.holding(TOOLS)):
        message["tool_calls"] = held
    elif (spans := answer_spans(held) if key in ("answers", "answer") else None) is not None or (
        key == "answers" and not held and not row.filled(TOOLS)
    ):
        if not spans:
            raise LeftOut(UNANSWERED)
        message["content"] = _required(name, spans[0])
    elif isinstance(held, list) and looks_like_parts(held, typed=True):
        if any(key not in ("type", "text", "value", "annotations") for part in held for key in by_name(part)):
            raise InvalidRow(f'"{name}" could be content parts or a JSON answer. Put parts in a message. {_AS_JSON}')
        message["content"] = held
    else:
        _refuse_unclear_json(row, name, held, picked=bool(options.completion_column))
        return name, [message | {"content": _required(name, value)}]
    return name, read_messages([message], name, row.findings)


def _refuse_unclear_json(row: Row, name: str, held: Any, *, picked: bool) -> None:
    if inner := _chat_inside(held, name):
        raise InvalidRow(f'"{name}" holds a message. Pass its path: --completion-column {inner}. {_AS_JSON}')
    if isinstance(held, list) and looks_like_parts(held):
        raise InvalidRow(f'"{name}" looks like content parts. Give each a "type", such as "text". {_AS_JSON}')
    in_list = any(plain_name(name).startswith(f"{column}.") for column in LISTS) and isinstance(held, list)
    if not picked and (row.key(name) == "answers" or in_list):
        path = next((path for path, item in descendants(held, row.key(name)) if isinstance(item, str)), name)
        raise InvalidRow(
            f'"{name}" may hold several answers. Pass the path of one, such as --completion-column {path}, '
            "or the column's name to learn its JSON."
        )


def _chat_inside(value: Any, name: str) -> str | None:
    """The path of a message, or of the text in a server's response."""
    if not isinstance(value, dict | list):
        return None
    for path, item in descendants(value, name):
        keys = by_name(item)
        if is_message(item):
            return path.removesuffix(".0")
        if {"text", "finish_reason"} <= keys.keys():
            return f"{path}.text"
        for key in ("parts", "content"):
            if isinstance(keys.get(key), list) and looks_like_parts(keys[key]) and "text" in by_name(keys[key][0]):
                return f"{path}.{key}" + (".0.text" if len(keys[key]) == 1 else "")
    return None


def _prompt(row: Row, options: FormatOptions) -> list[Message]:
    if options.prompt_template:
        parts = template_parts(options.prompt_template)
        cells = [as_text(row.pick(name, "--prompt-template")[1], name) if name else "" for _, name in parts]
        if not "".join(cells).strip():
            raise InvalidRow("every column that --prompt-template names is empty. Fill one in.")
        return [{"role": "user", "content": "".join(part[0] + cell for part, cell in zip(parts, cells, strict=True))}]
    inputs = []
    if options.prompt_column:
        name, value = row.pick(options.prompt_column, "--prompt-column")
    else:
        chats = tuple(k for k in CHATS if k != "contents" or looks_like_messages(row.fields.get(row.names.get(k, k))))
        kinds: list[tuple[str, ...]] = [PROMPTS + chats, INPUTS[1:]]
        name = row.only(next(iter([*filter(row.filled, kinds), *filter(row.among, kinds), *kinds])), "prompt")
        value = row.take(name)
        inputs = [other for other in row.filled(INPUTS) if other != name]
        if row.key(name) == "user" and "input" in map(row.key, inputs):
            raise row.unclear(f'"{name}" could be the prompt, or the name of its author.')
        if evidence := row.filled(EVIDENCE):
            raise row.unclear(f'"{evidence[0]}" looks like a part of the prompt.')
    held = structure(value)
    if looks_like_messages(held) or (row.key(name) in CHATS and not options.prompt_column):
        context = read_messages(value, name, row.findings)
        return [message | {"weight": 0} if message["role"] == "assistant" else message for message in context]
    if not (isinstance(held, list) and looks_like_parts(held)) and (inner := _chat_inside(held, name)):
        raise InvalidRow(
            f'"{name}" holds a message. Pass its path, --prompt-column {inner}, or put it in a --prompt-template.'
        )
    question, passages = [_required(name, _text(row, name, value))], [row.text(other) for other in inputs]
    squad = "answers" in row.names and (row.names["answers"] in row.used or not row.among(REPLIES))
    squad = squad and answer_spans(row.fields[row.names["answers"]]) is not None
    return [{"role": "user", "content": "\n\n".join(passages + question if squad else question + passages)}]


def _text(row: Row, name: str, value: Any) -> str:
    """Of a column, which may hold a list of content parts."""
    if isinstance(held := structure(value), list) and looks_like_parts(held):
        return read_messages({"role": "user", "content": held}, name, row.findings)[-1]["content"]
    return as_text(value, name)


def _history(row: Row) -> list[Message]:
    """Earlier turns, as messages or as Alpaca's [[question, answer], ...]."""
    if not (names := row.filled(HISTORIES)):
        return []
    history = as_json(row.take(names[0]), names[0])
    if not looks_like_messages(history) and not (isinstance(history, list) and all(map(by_name, history))):
        if not isinstance(history, list) or not all(isinstance(p, list | tuple) and len(p) == 2 for p in history):
            raise InvalidRow(f'"{names[0]}" must be a list of [question, answer] pairs.')
        history = [{"user": question, "assistant": answer} for question, answer in history]
    return read_messages(history, names[0], row.findings) if history else []
