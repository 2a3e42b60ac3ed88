"""Preference rows: a chosen and a rejected reply to one prompt, or one reply labelled good or bad."""

import re
from dataclasses import replace
from itertools import takewhile
from typing import Any

from lora_ffn.config.data import FormatOptions
from lora_ffn.data.columns import CHATS, INPUTS, METADATA, PROMPTS, SYSTEMS, plain_name
from lora_ffn.data.conversation import Conversation, Message
from lora_ffn.data.rows.feedback import (
    CHOSEN,
    NUMBERED,
    REJECTED,
    WINNERS,
    check_feedback,
    kind_of,
    marks,
    number,
    truth,
    verdict,
)
from lora_ffn.data.rows.keys import is_filled, structure
from lora_ffn.data.rows.messages import looks_like_messages
from lora_ffn.data.rows.row import Row
from lora_ffn.data.rows.shapes import EmptyReply, read_chat, refuse_media
from lora_ffn.data.rows.transcripts import transcript_turns
from lora_ffn.data.values import InvalidRow, LeftOut, as_text

EQUAL_SIDES, ONE_SIDED, TIED = "equal on both sides", "empty on one side", "tied"
_WORD = re.compile(r"\s*(?:[^\s\u2e80-\U0010ffff]+|\S)")  # or one character of a script without spaces
_OPEN_TURN = {"role": "assistant", "content": ""}  # a prompt that is a transcript ends with a bare "Assistant:"
_SUPERVISED = "For supervised training, pass --objective sft."


def is_pair(row: Row) -> bool:
    """A yes or a no under "rejected", with no "chosen" beside it, is no reply."""
    worse = [n for n in _columns(row, REJECTED) if row.key(n) != "rejected" or truth(row.fields[n]) is None]
    both = _columns(row, REJECTED) and _columns(row, CHOSEN)
    return bool(worse or both or (len(_columns(row, NUMBERED)) == 2 and row.among(WINNERS)))


def is_labelled(row: Row) -> bool:
    return bool(_verdicts(row)) and bool(row.among(CHATS + PROMPTS + INPUTS) or row.named)


def read_pair(row: Row, options: FormatOptions) -> Conversation:
    """The chosen side, with the other as its `rejected`. What the two share is the prompt, and is not learned."""
    _honour_switches(row, options)
    better, worse = _sides(row, options)
    for path, option in ((better, "--chosen-column"), (worse, "--rejected-column")):
        if path and not is_filled(structure(row.pick(path, option)[1])):
            raise LeftOut(ONE_SIDED)
    if better and _lacks_prompt(row, options, better, worse):
        row = _with_common_start(row, better, worse)
    chosen = _side(row, options, better, worse)
    if better is None:  # the row is a chat or a prompt with its reply, and has a worse reply beside it (ms-swift)
        fields = {"messages": chosen.prompt, worse: row.pick(worse, "--rejected-column")[1]}
        rejected = replace(_side(Row(fields, []), FormatOptions(), worse, None), tools=chosen.tools)
    else:
        rejected = _side(row, options, worse, better)

    first, second = map(_unweighted, (chosen.messages, rejected.messages))
    if first == second:
        raise LeftOut(EQUAL_SIDES)
    shared = next((i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), None)
    if shared is None:
        raise LeftOut(ONE_SIDED)
    if not shared or {first[shared]["role"], second[shared]["role"]} != {"assistant"}:
        raise InvalidRow(f'"{better}" and "{worse}" answer different prompts. They must first differ in a reply.')
    chosen, rejected = chosen.judged_from(shared), rejected.judged_from(shared)
    if not (chosen.learned_turns and rejected.learned_turns):
        raise LeftOut(ONE_SIDED)
    return replace(chosen, rejected=rejected, unused=tuple(name for name in chosen.unused if name not in row.used))


def read_labelled(row: Row, options: FormatOptions) -> Conversation:
    """The label judges what follows the last question, and is stored as the column "good"."""
    _honour_switches(row, options)
    if options.label_column:
        name, value = row.pick(options.label_column, "--label-column")
        said = {name: False if number(value) == -1 else truth(value)}
    else:
        said = dict(_verdicts(row))
        row.used.update(said, (path.rpartition(".")[0] for path in said))
    if not said or None in said.values():
        which = f'"{next(iter(said))}" is' if said else "no column says that the reply is"
        raise InvalidRow(
            f"{which} {'neither good nor' if said else 'good or'} bad. Write true or false in a column named "
            f'"label", or in the one that --label-column names. {_SUPERVISED}'
        )
    if len(set(said.values())) > 1:
        names = " and ".join(f'"{name}"' for name in said)
        raise InvalidRow(f"{names} disagree on whether the reply is good. Name one with --label-column.")
    found = read_chat(row, options)
    asked = max((i for i, m in enumerate(found.messages[: found.learned_turns[-1]]) if m["role"] == "user"), default=0)
    return replace(found.judged_from(asked + 1), columns={"good": all(said.values())})


def _columns(row: Row, pattern: re.Pattern[str]) -> list[str]:
    """A boolean under such a name is a label."""
    found = [name for name, value in row.fields.items() if not isinstance(value, bool) and name not in row.reserved]
    return [name for name in found if pattern.fullmatch(row.key(name)) and row.fields[name] is not None]


def _verdicts(row: Row) -> dict[str, bool]:
    labels = {path: verdict(key, value) for path, key, value in marks(row.spare()) if kind_of(key) == "label"}
    return {path: said for path, said in labels.items() if said is not None}


def _honour_switches(row: Row, options: FormatOptions) -> None:
    if not (options.prompt_column or options.prompt_template):
        refuse_media(row)
    row.used.update(check_feedback({k: v for k, v in row.spare().items() if "switch" in kind_of(k)}, None))


def _sides(row: Row, options: FormatOptions) -> tuple[str | None, str]:
    """The paths of the chosen reply, unless it is the row's ordinary one, and of the rejected reply."""
    better = [options.chosen_column] if options.chosen_column else _columns(row, CHOSEN)
    worse = [options.rejected_column] if options.rejected_column else _columns(row, REJECTED)
    if not (better or worse) and len(sides := _columns(row, NUMBERED)) == 2 and (judges := row.among(WINNERS)):
        winner = plain_name(row.text(judges[0]))
        if re.match("tie|both|neither|equal", winner):
            raise LeftOut(TIED)
        better = [name for name in sides if row.key(name).rpartition("_")[2] == winner.rpartition("_")[2]]
        worse = [name for name in sides if name not in better]
        if len(better) != 1:
            raise InvalidRow(f'"{judges[0]}" names neither "{sides[0]}" nor "{sides[1]}". Name one, or write "tie".')
    if len(worse) != 1 or len(better) > 1:
        names = " or ".join(f'"{name}"' for name in (better if len(better) > 1 else worse))
        problem = f"a side of the pair could be {names}." if names else "no column holds a rejected reply."
        raise InvalidRow(f"{problem} Pass --chosen-column and --rejected-column. {_SUPERVISED}")
    return next(iter(better), None), worse[0]


def _lacks_prompt(row: Row, options: FormatOptions, *sides: str) -> bool:
    """Whether the sides are two whole texts. Text in any other column might be their prompt."""
    if options.prompt_column or options.prompt_template:
        return False
    texts = [row.fields.get(name) for name in sides]
    others = [v for k, v in row.spare().items() if row.key(k) not in METADATA + SYSTEMS and is_filled(v)]
    whole = all(isinstance(text, str) and not (looks_like_messages(text) or transcript_turns(text)) for text in texts)
    has_prompt = any(row.key(name) in PROMPTS + INPUTS for name in row.fields)  # even if it is blank
    return whole and not has_prompt and all(number(value) is not None for value in others)


def _with_common_start(row: Row, *sides: str) -> Row:
    """The row with the whole words that both sides begin with as its prompt."""
    texts = [as_text(row.fields[name], name) for name in sides]
    if texts[0] == texts[1]:
        raise LeftOut(EQUAL_SIDES)
    words = takewhile(lambda pair: pair[0] == pair[1], zip(*map(_WORD.findall, texts), strict=False))
    if not (start := "".join(word for word, _ in words)):
        raise InvalidRow(f'"{sides[0]}" and "{sides[1]}" have no prompt and no common start. Add a "prompt" column.')
    replies = {name: text[len(start) :] for name, text in zip(sides, texts, strict=True)}
    if not all(map(is_filled, replies.values())):
        raise LeftOut(ONE_SIDED)
    return Row(row.fields | replies | {"prompt": start}, row.named, row.lifted)


def _side(row: Row, options: FormatOptions, own: str | None, other: str | None) -> Conversation:
    """As supervised training reads the row when `own` is its completion column."""
    view = Row(row.fields, [*row.named, *filter(None, (own, other))], row.lifted)
    view.used, view.findings = row.used | view.reserved, row.findings
    try:
        found = read_chat(view, options.model_copy(update={"completion_column": own}))
    except EmptyReply:
        raise LeftOut(ONE_SIDED) from None
    *context, reply = found.messages
    if reply["role"] == "assistant" and context and context[-1].get("weight") == 0:
        raise InvalidRow(f'the prompt ends with a reply, and "{own}" is another. End the prompt with the question.')
    if context and (turns := transcript_turns(context[-1]["content"])) and turns[-1] == _OPEN_TURN:
        reply = reply | {"content": reply["content"].removeprefix(" ")}
        return replace(found, messages=[*context[:-1], *turns[:-1], reply])
    return found


def _unweighted(messages: list[Message]) -> list[dict[str, Any]]:
    return [{key: value for key, value in message.items() if key != "weight"} for message in messages]
