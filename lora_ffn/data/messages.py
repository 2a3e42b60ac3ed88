"""OpenAI and ShareGPT messages and tools, checked and put in one form."""

import re
from typing import Any

from lora_ffn.data.conversation import Message, Tools
from lora_ffn.data.values import MAX_MESSAGES, InvalidRow, as_json, as_text, is_blank, json_text, parse_json

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "tool_response", "ipython"), "tool"),
}
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
WEIGHT_KEYS = ("weight", "train", "training", "loss")

_LIST_OF_OBJECTS = re.compile(r"\s*\[\s*\{.*\}\s*\]\s*", re.DOTALL)
_PYTHON_ROLE = re.compile(rf"'(role|from)': '({'|'.join(ROLES)})'")


def looks_like_messages(value: Any) -> bool:
    """Tells messages, which a table stores as text, from an answer that happens to be a list or an object."""
    if isinstance(value, str):
        if not _LIST_OF_OBJECTS.fullmatch(value):
            return False
        try:
            value = parse_json(value)
        except (ValueError, InvalidRow):  # pandas writes lists as Python does: reading those names the fault
            return bool(_PYTHON_ROLE.search(value))
    return any(map(_is_message, value if isinstance(value, list | tuple) else [value]))


def _is_message(item: Any) -> bool:
    return (
        isinstance(item, dict)
        and _speaker(item) in ROLES
        and not item.keys().isdisjoint(("content", "value", "tool_calls"))
    )


def _speaker(item: dict[str, Any]) -> str:
    return str(item.get("role") or item.get("from") or "").strip().lower()


def read_messages(value: Any, field: str) -> list[Message]:
    value = as_json(value, field)
    value = [value] if isinstance(value, dict) else value
    if not isinstance(value, list | tuple) or not value:
        found = "" if isinstance(value, list | tuple) else f", not of type {type(value).__name__}"
        raise InvalidRow(f'"{field}" must be a list of messages, such as [{{"role": "user", "content": "Hi"}}]{found}.')
    if len(value) > MAX_MESSAGES:
        raise InvalidRow(f'"{field}" has {len(value):,} messages, and the limit is {MAX_MESSAGES:,}. Split the chat.')
    return [_message(item, f"{field}[{i}]") for i, item in enumerate(value)]


def _message(item: Any, field: str) -> Message:
    item = as_json(item, field)
    if not isinstance(item, dict):
        raise InvalidRow(f'"{field}" must be an object with "role" and "content".')
    speaker = _speaker(item)
    if speaker not in ROLES:
        found = f'the unknown role "{speaker[:40]}"' if speaker else 'no "role"'
        raise InvalidRow(f'"{field}" has {found}. Use system, user, assistant or tool.')
    role = ROLES[speaker]
    content = item["content"] if item.get("content") is not None else item.get("value")
    calls = item.get("tool_calls") or item.get("function_call")
    if speaker in ("function_call", "tool_call"):
        content, calls = "", calls or content
    if content is None and role != "assistant":
        raise InvalidRow(f'"{field}" has no "content". Fill it in.')
    message: Message = {"role": role, "content": content if isinstance(content, str) else _content(content, field)}
    if calls:
        if role != "assistant":
            raise InvalidRow(f'"{field}" has tool calls, but its role is {role}. Only the assistant calls tools.')
        if tool_calls := [_tool_call(call, f"{field}.tool_calls") for call in _listed(calls, f"{field}.tool_calls")]:
            message["tool_calls"] = tool_calls
    for key, value in item.items():
        if key in ("role", "content") or is_blank(value):
            continue
        if key in REASONING_KEYS and role == "assistant":
            message["reasoning_content"] = as_text(value, f"{field}.{key}")
        elif key in ("name", "tool_call_id"):
            message[key] = as_text(value, f"{field}.{key}")
        elif key in ("images", "image", "audio", "tools") and value:
            raise InvalidRow(f'"{field}" has "{key}". A message can hold only text; tools go in a "tools" column.')
        elif key in WEIGHT_KEYS and role == "assistant":
            if value not in (0, 1):
                raise InvalidRow(f'"{field}.{key}" must be 1 (learn this reply) or 0 (context only).')
            if not value:
                message["weight"] = 0
    return message


def _content(content: Any, field: str) -> str:
    """Text parts are joined. Any other JSON is the message's text."""
    if not isinstance(content, list) or not any(map(_is_part, content)):
        return as_text(content, field)
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else type(part).__name__
        if kind not in ("text", "input_text", "output_text") or "text" not in part:
            raise InvalidRow(f'"{field}" has a content part of type "{kind}". Only text parts can be trained on.')
    return "".join(as_text(part["text"], field) for part in content)


def _is_part(item: Any) -> bool:
    kinds = ("text", "image", "audio", "video", "file", "document", "tool_use", "tool_result", "thinking", "refusal")
    kind = str(item.get("type")) if isinstance(item, dict) else ""
    return kind.removeprefix("input_").removeprefix("output_").removesuffix("_url") in kinds


def _listed(value: Any, field: str) -> list[Any]:
    value = as_json(value, field)
    return value if isinstance(value, list) else [] if value is None else [value]


def _function(item: Any, field: str) -> dict[str, Any]:
    """The object that has the function's name, whether or not it is wrapped as {"function": ...}."""
    function = item.get("function", item) if isinstance(item, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InvalidRow(f'"{field}" must list objects that each have a function\'s "name".')
    json_text(function, field)  # refuses what is not JSON, or is nested too deeply
    return function


def _tool_call(call: Any, field: str) -> dict[str, Any]:
    call = as_json(call, field)
    function = _function(call, field)
    arguments = as_json(function.get("arguments") or function.get("parameters") or {}, f"{field}.arguments")
    if not isinstance(arguments, dict):
        raise InvalidRow(f'"{field}.arguments" must be a JSON object.')
    json_text(arguments, f"{field}.arguments")
    named = {"id": as_text(call["id"], f"{field}.id")} if call.get("id") else {}
    return named | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def read_tools(value: Any, field: str = "tools") -> Tools:
    if is_blank(value):
        return None
    functions = [_function(as_json(tool, field), field) for tool in _listed(value, field)]
    return [
        {"type": "function", "function": {k: as_json(v, field) if k == "parameters" else v for k, v in f.items()}}
        for f in ({key: item for key, item in function.items() if key != "type"} for function in functions)
    ] or None
