"""A row to a conversation. Each row's shape is recognised from that row alone."""

from functools import lru_cache
from string import Formatter
from typing import Any

from lora_ffn.config.data import FormatOptions
from lora_ffn.data.conversation import Conversation, Message, with_system
from lora_ffn.data.messages import REASONING_KEYS, looks_like_messages, read_messages, read_tools
from lora_ffn.data.values import MAX_ROW_CHARACTERS, TOO_LARGE, InvalidRow, as_json, as_text, is_blank, is_null
from lora_ffn.errors import LoraFfnError, did_you_mean

CHATS = ("messages", "conversations", "conversation", "chat")
PROMPTS = ("prompt", "instruction", "question", "query", "problem", "user", "human", "问题", "指令")
INPUTS = ("context", "input", "inputs", "输入")  # added to the prompt; the prompt itself where there is no other
REPLIES = (
    *("completion", "output", "outputs", "answer", "response", "reply", "solution", "target", "targets", "assistant"),
    *("答案", "回答", "输出"),
)
SYSTEMS = ("system", "system_prompt", "system_message")
# A question is incomplete without these, and only the user knows how to word them into it.
EVIDENCE = ("choices", "options", "passage", "document", "documents", "article", "schema", "table")
MEDIA = ("image", "images", "audio", "audios", "video", "videos")
# Beside any other column, "text" is more likely an input with its label than a document.
METADATA = ("id", "idx", "index", "url", "title", "source", "meta", "metadata", "date", "timestamp", "language", "lang")


@lru_cache(maxsize=4096)
def _plain(column: Any) -> str:
    return "_".join(str(column).casefold().split())


class _Row:
    """Columns found whatever their case and spacing."""

    def __init__(self, fields: dict[Any, Any]) -> None:
        self.fields = fields
        self.names = {_plain(name): name for name in fields if not is_null(fields[name])}
        if len(self.names) < len(fields):
            filled = [name for name in fields if not is_null(fields[name])]
            if clash := [name for name in filled if self.names[_plain(name)] != name]:
                raise InvalidRow(f'"{clash[0]}" and "{self.names[_plain(clash[0])]}" are the same name. Rename one.')

    def among(self, candidates: tuple[str, ...]) -> list[str]:
        return [self.names[name] for name in candidates if name in self.names]

    def filled(self, candidates: tuple[str, ...]) -> list[str]:
        values = {name: self.fields[name] for name in self.among(candidates)}
        return [name for name, value in values.items() if (value if isinstance(value, list) else not is_blank(value))]

    def column(self, wanted: str, option: str) -> str:
        for name in self.fields:
            if _plain(name) == _plain(wanted):
                return self.names.get(_plain(wanted), name)
        hint = did_you_mean(wanted, map(str, self.fields))
        raise InvalidRow(f'there is no column "{wanted}" ({option}). The columns are {self.listing()}.{hint}')

    def text(self, name: str) -> str:
        return as_text(self.fields[name], name)

    def required(self, name: str) -> str:
        if not (text := self.text(name)).strip():
            raise InvalidRow(f'"{name}" is empty. Fill it in.')
        return text

    def listing(self) -> str:
        return ", ".join(f'"{str(name)[:60]}"' for name in list(self.fields)[:30]) or "none"

    def unclear(self, why: str) -> InvalidRow:
        return InvalidRow(
            f"{why} The columns are {self.listing()}. Pass --prompt-column (or --prompt-template, for several) "
            "and --completion-column, or --text-column for plain text. Delete any title above a table's header."
        )

    def only(self, candidates: tuple[str, ...], what: str) -> str:
        """The one column that can be the prompt, or the reply."""
        found = self.among(candidates) or [name for name in self.fields if _plain(name) in candidates][:1]
        if len(found) != 1:
            which = " or ".join(f'"{name}"' for name in found)
            raise self.unclear(f"the {what} could be {which}." if found else f"no column is named like a {what}.")
        return found[0]


def check_columns(options: FormatOptions) -> None:
    """Refuse options that no row could satisfy."""
    if options.prompt_column and options.prompt_template:
        raise LoraFfnError("Pass --prompt-column or --prompt-template, not both.")
    if options.text_column and (options.prompt_column or options.prompt_template or options.completion_column):
        raise LoraFfnError("--text-column is for plain text. It cannot go with a prompt or a completion column.")
    if options.prompt_column and _plain(options.prompt_column) == _plain(options.completion_column):
        raise LoraFfnError(f'--prompt-column and --completion-column are both "{options.prompt_column}". Change one.')
    if options.prompt_template:
        _template_parts(options.prompt_template)


@lru_cache
def _template_parts(template: str) -> list[tuple[str, str | None]]:
    try:
        parts = list(Formatter().parse(template))
    except ValueError:
        parts = []
    if not any(name for _, name, _, _ in parts) or any(name == "" or spec or cast for _, name, spec, cast in parts):
        raise LoraFfnError(
            '--prompt-template must name columns in braces, as in "Translate {text}". Write {{ and }} for real braces.'
        )
    return [(literal, name) for literal, name, _, _ in parts]


def to_conversations(fields: Any, options: FormatOptions, *, need_replies: bool = True) -> list[Conversation]:
    """`options.system` must already hold the text of any system file."""
    if isinstance(fields, InvalidRow):
        raise fields
    if isinstance(fields, list) and looks_like_messages(fields):
        fields = {"messages": fields}
    if not isinstance(fields, dict):
        raise InvalidRow(
            'it must be an object with named fields, such as {"prompt": "...", "completion": "..."}. '
            "A file that is one array of rows must be named .json."
        )
    row = _Row(fields)
    named = options.prompt_column or options.prompt_template or options.completion_column
    if options.text_column:
        conversation = Conversation(text=row.required(row.column(options.text_column, "--text-column")))
    elif not named and "text" in row.names and not row.among(CHATS + PROMPTS + INPUTS + REPLIES):
        if any(name not in ("text", *METADATA) for name in row.names):
            raise row.unclear('"text" could be a prompt or a document.')
        conversation = Conversation(text=row.required(row.names["text"]))
    else:
        conversation = _chat(row, options, need_replies)
    if conversation.text is not None and not need_replies:
        conversation = Conversation(with_system([{"role": "user", "content": conversation.text}], options.system))
    if len(conversation.text or "") + sum(len(m["content"]) for m in conversation.messages) > MAX_ROW_CHARACTERS:
        raise InvalidRow(TOO_LARGE)
    return [conversation]


def _chat(row: _Row, options: FormatOptions, need_replies: bool) -> Conversation:
    named = options.prompt_column or options.prompt_template or options.completion_column
    preference = row.among(("chosen", "rejected", "rejected_response", "kto_tag")) or row.fields.get("label") is False
    if preference and need_replies and not options.completion_column:
        raise InvalidRow(
            "this is preference data (chosen and rejected replies), which supervised training cannot use as it "
            "is. To learn the preferred replies alone, name their column: --completion-column chosen."
        )
    if not named and (media := row.filled(MEDIA)):
        raise InvalidRow(f'"{media[0]}" holds images, audio or video. Only text can be trained on: remove the column.')
    if row.fields.get("chat_template_kwargs"):
        raise InvalidRow('"chat_template_kwargs" cannot be set by row. Remove it, and pass --chat-template-kwargs.')
    if not named and (chats := row.filled(CHATS)):
        field = chats[0] if len(chats) == 1 else row.only(CHATS, "chat")
        messages = read_messages(row.fields[field], field)
        if messages[-1]["role"] != "assistant" and row.filled(REPLIES):  # the chat is the prompt of that reply
            field, messages = _pair(row, options, need_replies)
    else:
        field, messages = _pair(row, options, need_replies)
    own = [name for name in row.filled(SYSTEMS) if not _is_named(name, options)]
    if own and messages[0]["role"] == "system" and messages[0]["content"] != row.text(own[0]):
        raise InvalidRow(f'"{own[0]}" and "{field}" hold different system prompts. Keep one.')
    tools = next((read_tools(row.fields[name], name) for name in row.filled(("tools", "functions"))), None)
    conversation = Conversation(with_system(messages, row.text(own[0]) if own else options.system), tools)
    if need_replies:
        _check_replies(Conversation(messages), field)
        if conversation.learned_turns[0] == 0:
            raise InvalidRow(
                f'"{field}" opens with a reply to no question. Give it "weight": 0, '
                "or put a question or a system prompt (--system) before it."
            )
    return conversation


def _is_named(column: str, options: FormatOptions) -> bool:
    names = [name for _, name in _template_parts(options.prompt_template)] if options.prompt_template else []
    return _plain(column) in map(_plain, [options.prompt_column, options.completion_column, *names])


def _check_replies(conversation: Conversation, field: str) -> None:
    turns = conversation.learned_turns
    if not turns:
        raise InvalidRow(f'"{field}" has no assistant reply to learn. Add one.')
    for i, message in enumerate(conversation.messages[: turns[-1] + 1]):
        needed = message["role"] == "user" or (message["role"] == "assistant" and message.get("weight", 1))
        if needed and not message["content"].strip() and "tool_calls" not in message:
            raise InvalidRow(f'"{field}[{i}]", from the {message["role"]}, has an empty "content". Fill it in.')


def _pair(row: _Row, options: FormatOptions, need_replies: bool) -> tuple[str, list[Message]]:
    """The reply's column, and the messages of a row that keeps prompt and reply apart."""
    try:
        if options.completion_column:
            name = row.column(options.completion_column, "--completion-column")
        else:
            name = row.only(tuple(name for name in REPLIES if not _is_named(name, options)), "reply")
        if looks_like_messages(row.fields[name]):
            reply = read_messages(row.fields[name], name)
        else:
            reply = [{"role": "assistant", "content": row.required(name)}]
    except InvalidRow:
        if need_replies:
            raise
        return "prompt", _prompt(row, options)
    if reply[0]["role"] in ("system", "user"):  # the column holds the whole chat
        return name, reply
    if not options.completion_column and (reasoning := row.filled(REASONING_KEYS)):
        reply[0].setdefault("reasoning_content", row.text(reasoning[0]))
    return name, _history(row, options) + _prompt(row, options) + reply


def _prompt(row: _Row, options: FormatOptions) -> list[Message]:
    if options.prompt_template:
        parts = _template_parts(options.prompt_template)
        cells = [row.text(row.column(name, "--prompt-template")) if name else "" for _, name in parts]
        if not "".join(cells).strip():
            raise InvalidRow("every column that --prompt-template names is empty. Fill one in.")
        return [{"role": "user", "content": "".join(part[0] + cell for part, cell in zip(parts, cells, strict=True))}]
    inputs = []
    if options.prompt_column:
        name = row.column(options.prompt_column, "--prompt-column")
    else:
        kinds = PROMPTS + CHATS, INPUTS[1:]
        candidates = next(filter(row.filled, kinds), None) or next(filter(row.among, kinds), kinds[0])
        name = row.only(tuple(name for name in candidates if not _is_named(name, options)), "prompt")
        inputs = [other for other in row.filled(INPUTS) if other != name and not _is_named(other, options)]
        if _plain(name) == "user" and "input" in map(_plain, inputs):
            raise row.unclear(f'"{name}" could be the prompt, or the name of its author.')
        if evidence := row.filled(EVIDENCE):
            raise row.unclear(f'"{evidence[0]}" looks like a part of the prompt.')
    if looks_like_messages(row.fields[name]) or (_plain(name) in CHATS and not options.prompt_column):
        context = read_messages(row.fields[name], name)
        return [message | {"weight": 0} if message["role"] == "assistant" else message for message in context]
    return [{"role": "user", "content": "\n\n".join([row.required(name), *map(row.text, inputs)])}]


def _history(row: _Row, options: FormatOptions) -> list[Message]:
    """Alpaca's earlier turns: [[question, answer], ...]."""
    if not (names := row.filled(("history",))) or _is_named(names[0], options):
        return []
    history = as_json(row.fields[names[0]], names[0])
    if not looks_like_messages(history):
        if not isinstance(history, list) or not all(isinstance(p, list | tuple) and len(p) == 2 for p in history):
            raise InvalidRow(f'"{names[0]}" must be a list of [question, answer] pairs.')
        roles = ("user", "assistant")
        history = [{"role": role, "content": text} for pair in history for role, text in zip(roles, pair, strict=True)]
    return read_messages(history, names[0]) if history else []
