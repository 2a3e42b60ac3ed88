"""The kinds of row that objectives train on, and which kind a data set holds."""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from typing import Any

from lora_ffn.config.base import flag
from lora_ffn.config.data import FormatOptions, RowKind
from lora_ffn.data.rows.preferences import is_labelled, is_pair, read_labelled, read_pair
from lora_ffn.data.rows.prompts import read_prompt
from lora_ffn.data.rows.shapes import Reader, flat_rows, read_reply
from lora_ffn.data.values import InvalidRow
from lora_ffn.errors import LoraFfnError

READERS: dict[RowKind, Reader] = {
    "replies": read_reply,
    "pairs": read_pair,
    "labelled": read_labelled,
    "prompts": read_prompt,
}
ROW_NAMES: dict[RowKind, str] = {
    "replies": "replies or text",
    "pairs": "pairs of a chosen and a rejected reply",
    "labelled": "replies labelled good or bad",
    "prompts": "prompts",
}
VOTING_ROWS = 100
_COLUMN_KINDS: dict[str, tuple[RowKind, ...]] = {
    "chosen_column": ("pairs",),
    "rejected_column": ("pairs",),
    "label_column": ("labelled",),
    "completion_column": ("replies", "labelled", "prompts"),
    "text_column": ("replies", "prompts"),
}


def detect_kind(rows: Iterable[Any], options: FormatOptions) -> RowKind:
    """The kind that the named columns imply, or else that of most of the first rows. Others are then invalid."""
    for option, kinds in _COLUMN_KINDS.items():
        if getattr(options, option):
            return kinds[0]
    votes = Counter[RowKind]()
    for fields in islice(rows, VOTING_ROWS):
        with suppress(InvalidRow):
            for row, _ in islice(flat_rows(fields, options), 1):
                votes["pairs" if is_pair(row) else "labelled" if is_labelled(row) else "replies"] += 1
    return max(READERS, key=votes.__getitem__)


def check_kind(options: FormatOptions, kind: RowKind) -> None:
    """Refuse options that rows of this kind would ignore."""
    for option, kinds in _COLUMN_KINDS.items():
        if getattr(options, option) and kind not in kinds:
            own = " and ".join(flag(name) for name, kinds in _COLUMN_KINDS.items() if kind in kinds)
            raise LoraFfnError(f"{flag(option)} does not go with this objective, whose rows take {own}.")
    if options.learn == "all" and kind != "replies":
        raise LoraFfnError("--learn all is for supervised training. Leave it out, or pass --objective sft.")
