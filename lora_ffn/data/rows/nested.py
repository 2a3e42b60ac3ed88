"""Rows that hold other rows: requests, lists of instances, SQuAD's paragraphs and OpenAssistant's trees."""

from collections.abc import Iterator
from typing import Any

from lora_ffn.data.columns import CHATS, INPUTS, PROMPTS, REPLIES, plain_name
from lora_ffn.data.rows.feedback import number
from lora_ffn.data.rows.keys import as_list, by_name, structure
from lora_ffn.data.rows.messages import looks_like_messages
from lora_ffn.data.rows.row import Row, path_steps
from lora_ffn.data.values import MAX_MESSAGES, InvalidRow, json_text

REQUESTS = (*CHATS, *PROMPTS, *INPUTS, "request", "body")  # may hold {"messages": ..., "tools": ...}
LISTS = ("instances", "paragraphs", "qas")  # each item is a row, which also has the columns beside the list
_TREE_KEYS = ("replies", "rank", "deleted", "review_result", "labels", "emojis", "detoxify", "events")


def unnest(row: Row, template: str | None = None) -> Iterator[Row]:
    """The flat rows in a row. A column that the prompt `template` quotes, or that a path leads into, stays whole."""
    for key, name in row.names.items():
        if key not in REQUESTS and key not in LISTS:
            continue
        value = structure(row.fields[name])
        if not isinstance(value, dict | list) or (name in row.reserved and _stays_whole(row, name, template)):
            continue
        if key in LISTS and isinstance(value, list) and not row.among(CHATS + REPLIES) and all(map(_is_row, value)):
            json_text(value, name)  # refuses what is nested too deeply
            for item in value:
                yield from unnest(row.lift(name, item), template)
            return
        if not isinstance(value, dict):
            continue
        keys = by_name(value)
        if key == "prompt" and {"role", "text"} <= keys.keys() and ("replies" in keys or "message_id" in keys):
            yield from (row.lift(name, {"messages": chat}) for chat in _best_paths(value, name))
            return
        if any(looks_like_messages(keys.get(chat)) for chat in CHATS):
            row = row.lift(name, value)
            break
    yield row


def has_any_column(fields: dict[Any, Any], named: list[str]) -> bool:
    """Whether one of these columns or paths is in the row, or in the first row inside it."""
    try:
        row = Row(fields, named)
        return bool(row.reserved or next(unnest(row), row).reserved)
    except InvalidRow:  # reading the row will say so, with its place
        return True


def _stays_whole(row: Row, name: str, template: str | None) -> bool:
    paths = [path for path in row.named if len(path_steps(path)) > 1 or f"{{{path}}}" in (template or "")]
    return any(plain_name(path_steps(path)[0]) == row.key(name) for path in paths)


def _is_row(item: Any) -> bool:
    return not by_name(item).keys().isdisjoint((*PROMPTS, *REPLIES, *LISTS))


def _best_paths(root: dict[str, Any], name: str) -> Iterator[list[dict[str, Any]]]:
    """Every question is followed to its best-ranked reply. A reply that several chats share is learned in the first."""
    learned: set[int] = set()
    paths = [[root]] if _is_kept(root) else []
    while paths:
        path = paths.pop()
        children = path[-1].get("replies") or []
        if not isinstance(children, list) or not all(isinstance(child, dict) for child in children):
            raise InvalidRow(f'"{name}" has "replies" that are not a list of messages.')
        if len(path) > MAX_MESSAGES:
            raise InvalidRow(f'"{name}" has a thread of over {MAX_MESSAGES:,} messages, the limit. Split it.')
        children = list(filter(_is_kept, children))
        ranks = [rank for child in children if (rank := number(child.get("rank"))) is not None]
        if ranks and len(path) % 2:
            children = [child for child in children if number(child.get("rank")) == min(ranks)]
        paths += [[*path, child] for child in reversed(children)]
        path = path[: len(path) // 2 * 2]  # a question at the end teaches nothing
        if not children and path and id(path[-1]) not in learned:
            yield [
                {k: v for k, v in node.items() if k not in _TREE_KEYS} | ({"weight": 0} if id(node) in learned else {})
                for node in path
            ]
            learned.update(map(id, path[1::2]))


def _is_kept(node: dict[str, Any]) -> bool:
    return not node.get("deleted") and node.get("review_result") is not False


def answer_spans(value: Any) -> list[Any] | None:
    """The texts of SQuAD's answers, which are alternatives. None for any other value."""
    items = list(map(by_name, as_list(structure(value))))
    if not items or not all("text" in item and "answer_start" in item for item in items):
        return None
    return [text for item in items for text in as_list(item["text"])]
