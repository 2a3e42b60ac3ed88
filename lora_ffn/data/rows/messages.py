"""The one reader of chats: it puts the messages of every dialect in dialects.py into OpenAI's form."""

import re
from dataclasses import dataclass, field
from typing import Any

from lora_ffn.data.columns import INPUTS, PROMPTS, REPLIES, plain_name
from lora_ffn.data.conversation import Message
from lora_ffn.data.rows.dialects import (
    MESSAGE_KEYS,
    METADATA_WORDS,
    PAIR_KEYS,
    PART_KINDS,
    PART_ROLES,
    RESULT_KEYS,
    ROLES,
    TEXT_KEYS,
)
from lora_ffn.data.rows.feedback import is_learned, kind_of, marks, number, truth
from lora_ffn.data.rows.keys import Findings, as_list, by_name, is_filled, sort_keys, structure
from lora_ffn.data.rows.tools import listed, read_call
from lora_ffn.data.rows.transcripts import split_calls, transcript_turns
from lora_ffn.data.values import MAX_MESSAGES, InvalidRow, as_json, as_text, json_text

_PAIR_KEYS = PAIR_KEYS | dict.fromkeys(PROMPTS + INPUTS[1:], "user") | dict.fromkeys(REPLIES, "assistant")
_ROLE_KEYS = [key for key, meaning in MESSAGE_KEYS.items() if meaning == "role"] + ["type"]  # "type" is LangChain's
_BODY_KEYS = [key for key, meaning in MESSAGE_KEYS.items() if meaning in ("content", "parts", "calls")]
_PART_EXTRAS = ("thought", "thought_signature", "cache_control", "annotations")
_PART_TYPE = re.compile(r"_(use|call|result|output|url|text|block)$|^(text/|markdown$|plain_?text$)", re.IGNORECASE)
_PYTHON_CHAT = re.compile(rf"\s*\[\s*\{{.*?'(role|from)': '({'|'.join(ROLES)})'", re.DOTALL)


def looks_like_messages(value: Any) -> bool:
    """Tells messages, which a table stores as text, from an answer that happens to be a list or an object."""
    value = structure(value)
    if isinstance(value, str):  # pandas writes lists as Python does: reading those names the fault
        return bool(_PYTHON_CHAT.match(value)) and value.rstrip().endswith("]")
    return any(map(is_message, as_list(value)))


def is_message(item: Any, *, pairs: bool = True) -> bool:
    """`pairs`: a question with its answer counts, because it stands where a row cannot."""
    if not (keys := by_name(item)):
        return False
    if "role" in keys and not keys.keys().isdisjoint(("content", "parts")):
        return True
    if _speaker(keys) in ROLES and ("type" not in keys or "content" in keys or "role" in keys):
        return any(isinstance(keys.get(key), str | list | dict) for key in _BODY_KEYS)
    if PART_KINDS.get(str(keys.get("type"))) in PART_ROLES:
        return "call_id" in keys or "summary" in keys
    return pairs and {"user", "assistant"} <= {PAIR_KEYS.get(key) for key in keys}


def _speaker(keys: dict[str, Any]) -> str:
    speaker = next((keys[key] for key in _ROLE_KEYS if is_filled(keys.get(key))), "")
    return plain_name(str(speaker.get("role") if isinstance(speaker, dict) else speaker))


def looks_like_parts(value: Any, *, typed: bool = False) -> bool:
    """Tells content parts from JSON such as [{"text": "Oslo", "label": "city"}]. `typed`: only those with a type."""
    return any(_is_part(by_name(item), typed) for item in as_list(value))


def _is_part(keys: dict[str, Any], typed: bool) -> bool:
    if "type" in keys or typed:
        return plain_name(str(keys.get("type"))) in PART_KINDS
    if "text" not in keys:
        return any(key in PART_KINDS and isinstance(value, dict) for key, value in keys.items())
    others = keys.keys() - {"text", *_PART_EXTRAS}
    return all("switch" in kind_of(key) or (key == "label" and isinstance(keys[key], bool)) for key in others)


@dataclass
class _Turn:
    """One message as it is gathered from its keys and parts."""

    role: str
    text: str = ""
    reasoning: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)
    names: dict[str, str] = field(default_factory=dict)
    switches: dict[str, bool] = field(default_factory=dict)
    """Whether each piece is learned, by the path of its switch. A piece with no switch is."""

    def messages(self, learned: bool) -> list[Message]:
        if self.results and not self.text.strip():
            return self.results
        message: Message = {"role": self.role, "content": self.text}
        if self.calls:
            message["tool_calls"] = self.calls
        if self.reasoning.strip():
            message["reasoning_content"] = self.reasoning
        if not learned and self.role == "assistant":
            message["weight"] = 0
        return [*self.results, message | self.names]


def read_messages(value: Any, field: str, findings: Findings | None = None) -> list[Message]:
    value = as_json(transcript_turns(value) or value, field)
    value = [value] if isinstance(value, dict) else value
    if not isinstance(value, list | tuple) or not value:
        found = "" if isinstance(value, list | tuple) else f", not of type {type(value).__name__}"
        raise InvalidRow(f'"{field}" must be a list of messages, such as [{{"role": "user", "content": "Hi"}}]{found}.')
    if len(value) > MAX_MESSAGES:
        raise InvalidRow(f'"{field}" has {len(value):,} messages, and the limit is {MAX_MESSAGES:,}. Split the chat.')
    reader = _Reader(findings or Findings())
    for i, item in enumerate(value):
        reader.add(item, f"{field}[{i}]")
    return reader.messages


class _Reader:
    def __init__(self, findings: Findings) -> None:
        self.findings = findings
        self.messages: list[Message] = []
        self.awaits_reply = False  # the last item was reasoning alone

    def add(self, item: Any, where: str) -> None:
        item = as_json(item, where)
        if not isinstance(item, dict):
            raise InvalidRow(f'"{where}" must be an object with "role" and "content".')
        if len(item) == 2 and not self.awaits_reply:  # most messages are this plain
            role, text = ROLES.get(str(item.get("role") or item.get("from"))), item.get("content") or item.get("value")
            if role and role != "call" and isinstance(text, str):
                self.messages.append({"role": role, "content": text})
                return
        keys = by_name(item)
        speaker = _speaker(keys)
        if PART_KINDS.get(speaker) in PART_ROLES and keys.get("type") == speaker and "role" not in keys:
            kind = PART_KINDS[speaker]
            self.message({"role": PART_ROLES[kind], "parts": [item]}, where, fragment=kind != "result")
        elif speaker in ROLES:
            self.message(item, where, fragment=ROLES[speaker] == "call" or keys.get("channel") == "analysis")
        elif not speaker and {"user", "assistant"} <= {_PAIR_KEYS.get(key) for key in keys}:
            known, others = sort_keys(item, _PAIR_KEYS, where)
            for role in ("system", "user") if is_filled(known.get("system")) else ("user",):
                self.message({"role": role, "content": known[role]}, where)
            self.message(others | {"role": "assistant", "content": known["assistant"]}, where)
        else:
            found = f'the unknown role "{speaker[:40]}"' if speaker else 'no "role"'
            raise InvalidRow(f'"{where}" has {found}. Use system, user, assistant or tool.')

    def message(self, item: dict[str, Any], where: str, *, fragment: bool = False) -> None:
        """A `fragment` is a call or reasoning that its dialect writes apart from the rest of the assistant's turn."""
        known, others = sort_keys(item, MESSAGE_KEYS, where)
        role = ROLES[_speaker(by_name(item))]
        turn = _Turn("assistant" if role == "call" else role)
        content, calls = known.get("content"), [known["calls"]] if is_filled(known.get("calls")) else []
        if role == "call" and not calls:
            (turn.reasoning, calls), content = split_calls(content), None
        elif content is None and "parts" not in known and turn.role != "assistant":
            raise InvalidRow(f'"{where}" has no "content". Fill it in.')
        self.content(turn, content, where)
        for part in listed(known.get("parts"), where):
            self.part(turn, part, where)
        for call in (call for group in calls for call in listed(group, f"{where}.tool_calls")):
            self.part(turn, {"tool_call": as_json(call, f"{where}.tool_calls")}, f"{where}.tool_calls")
        if known.get("channel") == "analysis":
            turn.reasoning, turn.text = turn.reasoning + turn.text, ""
        if is_filled(reasoning := known.get("reasoning")) and not isinstance(reasoning, bool):
            turn.reasoning += self.text(reasoning, f"{where}.reasoning")
        turn.names = {k: as_text(known[k], f"{where}.{k}") for k in ("name", "tool_call_id") if is_filled(known.get(k))}
        if turn.role != "assistant" and (turn.calls or turn.reasoning.strip()):
            what = "tool calls" if turn.calls else "reasoning"
            raise InvalidRow(f'"{where}" has {what}, but its role is {turn.role}. Only the assistant can have that.')
        if turn.role == "assistant" and turn.results:
            raise InvalidRow(f'"{where}" is a reply that holds a tool\'s result. Give the result its own message.')
        if turn.role == "assistant" and len(set(turn.switches.values())) > 1:
            off = next(path for path, learned in turn.switches.items() if not learned)
            raise InvalidRow(f'"{off}" switches off a part of a reply. Only a whole reply can have "weight": 0.')
        off_switch = self.other_keys(turn, others, where)
        self.append(turn.messages(not off_switch and all(turn.switches.values())), where, fragment)

    def append(self, messages: list[Message], where: str, fragment: bool) -> None:
        new, last = messages[0], self.messages[-1] if self.messages else {"role": None}
        only_reasoning = fragment and "tool_calls" not in new
        if new["role"] == last["role"] == "assistant" and (self.awaits_reply or (fragment and not only_reasoning)):
            if last.get("weight") != new.get("weight") and not self.awaits_reply:
                raise InvalidRow(f'"{where}" and the message before it are one reply. Give them the same "weight".')
            for key, value in new.items():
                joined = key in last and key in ("content", "reasoning_content", "tool_calls")
                last[key] = last[key] + value if joined else value
        else:
            self.messages += messages
        self.awaits_reply = only_reasoning

    def other_keys(self, turn: _Turn, others: dict[str, Any], where: str) -> str | None:
        """Account for the keys that hold no content. Returns the path of one that switches the loss off."""
        off = None
        found = [(key, key, value) for key, value in others.items()]
        for name, key, value in marks(others):  # such as {"metadata": {"weight": 0}}
            if name not in others and (truth(value) is not None or number(value) == -1):
                found.append((name, key, value))
        for name, key, value in found:
            path, kind = f"{where}.{name}", kind_of(key)
            if not kind:
                self.findings.unknown(key, value, where)
            elif turn.role == "assistant":
                if not is_learned(key, value, path):
                    off = path
                    self.findings.labelled_bad |= kind == "label"
            elif "switch" not in kind or (key == "weight" and truth(value) is not False):
                self.findings.skip(path)
            elif is_learned(key, value, path):
                raise InvalidRow(
                    f'"{path}" asks to learn a {turn.role} message, and only replies can be switched on. '
                    "Remove it. --learn all learns every message."
                )
        return off

    def text(self, value: Any, where: str) -> str:
        """The text of a value that may be parts, but no calls or results."""
        if isinstance(value, str):
            return value
        turn = _Turn("assistant")
        json_text(value, where)  # refuses what is nested too deeply
        self.content(turn, value, where)
        if turn.calls or turn.results or not all(turn.switches.values()):
            raise InvalidRow(f'"{where}" can hold only text here. Remove its calls, results and loss switches.')
        return turn.reasoning + turn.text

    def content(self, turn: _Turn, value: Any, where: str) -> None:
        """Parts are read one by one. Any other JSON is the message's text."""
        keys = by_name(value)
        if isinstance(keys.get("parts"), list) and keys.keys() <= {"parts", "role", "content_type"}:
            parts = keys["parts"]
        elif looks_like_parts(value, typed=turn.role == "tool") and (not keys or _is_lone_part(keys, turn.role)):
            parts = [value] if keys else value
        elif turn.role != "tool" and any(map(_is_nearly_part, as_list(value))):
            raise InvalidRow(
                f'"{where}" has content that looks like parts or messages of an unknown form. '
                'Write parts as {"type": "text", "text": ...}, and a JSON answer as a string.'
            )
        else:
            turn.text += as_text(value, where)
            return
        for part in parts:
            self.part(turn, part, where)

    def part(self, turn: _Turn, part: Any, where: str) -> None:
        part = {"text": part} if isinstance(part, str) else part
        keys = by_name(part)
        name = str(keys.get("type") or next((key for key in keys if key in PART_KINDS), next(iter(keys), "")))
        kind = PART_KINDS.get(name := plain_name(name), "other")
        if kind == "other":
            name = name or type(part).__name__
            raise InvalidRow(f'"{where}" has a content part of type "{name}". Only text parts can be trained on.')
        if kind == "marker":
            return self.findings.skip(f"{where}.{name}")
        if kind != "text" and isinstance(keys.get(name), dict):  # the part is wrapped in its kind
            inner = {key: value for key, value in keys[name].items() if value is not None}
            part = {k: v for k, v in part.items() if plain_name(k) != name and v is not None} | inner
        if kind == "call":
            call, others = read_call(part, where)
            turn.calls.append(call)
        elif kind == "result":
            others = self.result(turn, part, where)
        else:
            others = self.text_part(turn, part, kind, where)
        off = self.other_keys(turn, others, where)
        turn.switches[off or where] = not off

    def text_part(self, turn: _Turn, part: dict[str, Any], kind: str, where: str) -> dict[str, Any]:
        known, others = sort_keys(part, TEXT_KEYS, where)
        if "text" not in known and kind == "text":
            raise InvalidRow(f'"{where}" has a text part with no "text". Fill it in.')
        value = known["text"] if is_filled(known.get("text")) else known.get("summary") or known.get("text")
        if isinstance(value, dict) and (inner := by_name(value)).keys() & {"text", "value"}:
            return others | self.text_part(turn, inner, kind, where)
        pieces = value if isinstance(value, list) and kind == "reasoning" else [value]
        text = "\n\n".join(self.text(piece, where) for piece in pieces)
        if kind == "reasoning" or known.get("thought") is True:
            turn.reasoning += text
        elif is_filled(known.get("thought")) and known["thought"] is not False:
            others["thought"] = known["thought"]
        elif turn.calls and text.strip():
            raise InvalidRow(f'"{where}" has text after a tool call, and templates write it before. Move the text.')
        else:
            turn.text += text
        return others

    def result(self, turn: _Turn, part: dict[str, Any], where: str) -> dict[str, Any]:
        known, others = sort_keys(part, RESULT_KEYS, where)
        if "content" not in known and others:
            raise InvalidRow(f'"{where}" has a tool\'s result with "{next(iter(others))}", but no "content".')
        value = known.get("content")
        pieces = value if isinstance(value, list) and "content" in by_name(part) else []
        if any(by_name(piece).keys() == {"json"} for piece in pieces):  # Bedrock
            text = "".join(as_text(p["json"], where) if "json" in by_name(p) else self.text([p], where) for p in pieces)
        else:
            text = self.text(value, where) if isinstance(value, list) else as_text(value, where)
        names = {"name": known.get("name"), "tool_call_id": known.get("id") or known.get("own_id")}
        turn.results.append({"role": "tool", "content": text} | {k: as_text(v, where) for k, v in names.items() if v})
        return others


def _is_nearly_part(item: Any) -> bool:
    keys = by_name(item)
    if isinstance(kind := keys.get("type"), str) and (kind in keys or _PART_TYPE.search(kind)):
        return True
    telling = {key for key in keys if METADATA_WORDS.isdisjoint(key.split("_"))}
    telling -= {key for key in keys if keys[key] == "text" and re.fullmatch("kind|.+_type", key)}
    telling -= {key for key in keys if kind_of(key) and isinstance(keys[key], bool)}
    return is_message(item) or (len(telling) == 1 and telling <= {"text", "content", "text_block"})


def _is_lone_part(keys: dict[str, Any], role: str) -> bool:
    """An object outside a list is more often data, such as {"type": "file", "size": 3}, than a part."""
    kind = PART_KINDS.get(plain_name(str(keys.get("type", "text"))))
    if role == "tool" or (role == "assistant" and keys.keys() == {"text"}):
        return False
    return kind != "other" or not keys.keys().isdisjoint((keys["type"], "source", "url"))
