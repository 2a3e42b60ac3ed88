"""A row of token ids, with its labels or masks, to an example."""

from lora_ffn.data.example import IGNORE, Example
from lora_ffn.data.rows.row import Row
from lora_ffn.data.values import InvalidRow, as_json

LABELS = ("labels", "label_ids", "target_ids")
MASKS = ("completion_mask", "assistant_masks", "assistant_mask", "assistant_tokens_mask", "loss_mask", "labels_mask")
_PROMPT_LENGTHS = ("prompt_len", "prompt_length", "prefix_len", "prefix_length", "source_len", "response_start")
_PACKED = "says that several examples are packed in this row, and they would see each other. Give each its own row."


def read_example(row: Row, *, learn_all: bool) -> Example:
    """A token is learned if its label and every mask say so. Padding is removed."""
    ids = _integers(row, row.names["input_ids"])
    if min(ids) < 0:
        raise InvalidRow(f'"input_ids" holds {min(ids)}, which is no token id. Only "labels" can hold {IGNORE}.')
    start, end = _unpadded(row, ids)
    labels = ids
    for name in row.filled(LABELS):
        labels = _integers(row, name, len(ids))
        _check_labels(ids[start:end], labels[start:end], name)
    for name in row.filled(MASKS):
        labels = [label if on else IGNORE for label, on in zip(labels, _mask(row, name, len(ids)), strict=True)]
    if not row.filled(LABELS + MASKS) and (names := row.filled(_PROMPT_LENGTHS)):
        raise InvalidRow(f'"{names[0]}" is not applied, so the prompt would be learned. Give the row "labels".')
    ids = ids[start:end]
    labels = [IGNORE, *(ids[1:] if learn_all else labels[start + 1 : end])]
    last = max((i for i, label in enumerate(labels) if label != IGNORE), default=0)
    if not last:
        raise InvalidRow('"input_ids" has no token to learn after the first. Check its labels and masks.')
    return Example(ids[: last + 1], labels[: last + 1])


def _integers(row: Row, name: str, length: int | None = None, types: tuple[type, ...] = (int,)) -> list[int]:
    values = as_json(row.take(name), name)
    values = values.tolist() if hasattr(values, "tolist") else values  # an array or a tensor
    if not isinstance(values, list | tuple) or not values or not set(map(type, values)) <= set(types):
        raise InvalidRow(f'"{name}" must be a list of whole numbers, one for each token.')
    if length not in (None, len(values)):
        raise InvalidRow(f'"{name}" has {len(values):,} values, but "input_ids" has {length:,}. Give one a token.')
    return list(values)


def _mask(row: Row, name: str, length: int) -> list[int]:
    mask = _integers(row, name, length, (int, bool, float))
    if not set(mask) <= {0, 1}:
        raise InvalidRow(f'"{name}" must hold only 0 and 1. Weights and packed rows cannot be trained on.')
    return mask


def _unpadded(row: Row, ids: list[int]) -> tuple[int, int]:
    start, end = 0, len(ids)
    if names := row.filled(("attention_mask",)):
        mask = _mask(row, names[0], len(ids))
        start = mask.index(1) if any(mask) else 0
        end = start + int(sum(mask))
        if not all(mask[start:end]):
            raise InvalidRow(f'"{names[0]}" hides tokens between others. Remove those tokens.')
    elif not row.filled(LABELS + MASKS) and len(ids) > 3 and len(set(ids[-3:])) == 1:
        raise InvalidRow('"input_ids" seems to end in padding, which would be learned. Add an "attention_mask".')
    for name in row.filled(("position_ids",)):
        if 0 in _integers(row, name, len(ids))[start + 1 : end]:
            raise InvalidRow(f'"{name}" {_PACKED}')
    for name in row.filled(("seq_lengths",)):
        if len(_integers(row, name)) > 1:
            raise InvalidRow(f'"{name}" {_PACKED}')
    return start, end


def _check_labels(ids: list[int], labels: list[int], name: str) -> None:
    wrong = next((i for i, label in enumerate(labels) if label not in (IGNORE, ids[i])), None)
    if wrong is None:
        return
    if all(label in (IGNORE, token) for label, token in zip(labels, ids[1:], strict=False)):
        raise InvalidRow(f'"{name}" is shifted by one token. Line it up with "input_ids": training does the shift.')
    raise InvalidRow(
        f'"{name}" has {labels[wrong]} where "input_ids" has {ids[wrong]}. A label must be its own token or {IGNORE}.'
    )
