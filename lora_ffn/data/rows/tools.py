"""Tools and tool calls of every dialect, in OpenAI's form."""

from typing import Any

from lora_ffn.data.columns import plain_name
from lora_ffn.data.conversation import Tools
from lora_ffn.data.rows.dialects import CALL_KEYS, METADATA_WORDS, PARAMETER_KEYS, WRAPPERS
from lora_ffn.data.rows.feedback import kind_of
from lora_ffn.data.rows.keys import as_list, by_name, is_filled, sort_keys, structure
from lora_ffn.data.values import InvalidRow, as_json, as_text, is_blank, json_text


def listed(value: Any, field: str) -> list[Any]:
    return as_list(as_json(value, field))


def _wrapper(item: dict[str, Any]) -> str | None:
    return next((key for key in item if plain_name(key) in WRAPPERS and is_filled(item[key])), None)


def looks_like_calls(value: Any) -> bool:
    items = [by_name(item) for item in as_list(value)]
    meanings = [{CALL_KEYS.get(key) for key in by_name(item.get("function")) or item} for item in items]
    return bool(items) and all({"name", "arguments"} <= found for found in meanings)


def read_call(call: Any, field: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The call, and its keys that are no part of a call."""
    call = as_json(call, field)
    if isinstance(call, dict) and (key := _wrapper(call)):
        inner = structure(call[key])
        inner = {k: v for k, v in inner.items() if v is not None} if isinstance(inner, dict) else {"name": inner}
        call = {k: v for k, v in call.items() if k != key} | inner
    known, others = sort_keys(call, CALL_KEYS, field) if isinstance(call, dict) else ({}, {})
    if not isinstance(known.get("name"), str):
        raise InvalidRow(f'"{field}" must list objects that each have a function\'s "name".')
    for key, value in others.items():
        may_be_arguments = not is_filled(known.get("arguments")) or isinstance(structure(value), dict)
        words = plain_name(key).split("_")
        is_metadata = not METADATA_WORDS.isdisjoint(words) and "arguments" not in map(CALL_KEYS.get, words)
        if may_be_arguments and not kind_of(key) and not is_metadata:
            raise InvalidRow(f'"{field}" has "{key}", which is not understood. A call\'s arguments go in "arguments".')
    arguments = as_json(known.get("arguments") or {}, f"{field}.arguments")
    if not isinstance(arguments, dict):
        raise InvalidRow(f'"{field}.arguments" must be a JSON object.')
    json_text(arguments, f"{field}.arguments")  # refuses what is not JSON, or is nested too deeply
    identifier = known.get("id") or known.get("own_id")
    named = {"id": as_text(identifier, f"{field}.id")} if identifier else {}
    return named | {"type": "function", "function": {"name": known["name"], "arguments": arguments}}, others


def read_tools(value: Any, field: str = "tools") -> Tools:
    if is_blank(value):
        return None
    json_text(value := as_json(value, field), field)
    return [{"type": "function", "function": function} for function in _functions(value, field)] or None


def _functions(value: Any, field: str) -> list[dict[str, Any]]:
    functions = []
    for item in listed(value, field):
        tool = as_json(item, field)
        if isinstance(tool, dict) and (key := _wrapper(tool)):
            functions += _functions(tool[key], field)
        elif isinstance(tool, dict) and isinstance(tool.get("name"), str):
            functions.append(_function(tool, field))
        else:
            raise InvalidRow(f'"{field}" must list objects that each have a function\'s "name".')
    return functions


def _function(tool: dict[str, Any], field: str) -> dict[str, Any]:
    function: dict[str, Any] = {}
    for key, value in tool.items():
        if plain_name(key) in PARAMETER_KEYS and function.get("parameters") is None:
            schema = as_json(value, field)
            wrapped = key != "parameters" and isinstance(schema, dict) and list(schema) == ["json"]  # Bedrock
            function["parameters"] = as_json(schema["json"], field) if wrapped else schema
        elif key not in ("type", "cache_control"):
            function[key] = value
    return function
