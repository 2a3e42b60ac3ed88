"""What a row says about which replies to learn: loss switches, good/bad labels, scores and preference pairs."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from lora_ffn.data.columns import plain_name
from lora_ffn.data.rows.keys import is_filled, structure
from lora_ffn.data.values import InvalidRow, LeftOut

LABELLED_BAD, SWITCHED_OFF, UNANSWERED = "labelled bad", "switched off", "unanswered"

CHOSEN = re.compile(r"(chosen|preferred|accepted|winning)(_(response|output|completion|answer|reply|messages))?")
REJECTED = re.compile(
    r"(rejected|non_?preferred|dispreferred|losing)(_(response|output|completion|answer|reply|messages))?"
    r"|(response|output|completion|answer)_rejected|(bad|negative)_(response|output|completion|answer|reply)"
)
NUMBERED = re.compile(r"(response|conversation)_[ab01]")
WINNERS = ("winner", "preference", "better_response_id")  # names one of response_a and response_b

# The kinds of key, each with whether a true value means "learn it". The first match counts.
_OF = "((user|human|quality|overall|final|reply|response|answer|completion|output|preference|kto|binary)_)?"
_KINDS = (
    ("switch", True, r"((loss|sample|example|train|training|turn|message)_)?weights?|loss(_scale|_mask)?"),
    ("switch", True, r"((is|do|should|to|compute|use|has)_)?(train|training|trainable|learn(able)?|loss|supervised?)"),
    ("switch", True, r"train_on|is_target|(include_in|use_for)_(loss|training)"),
    ("switch", False, r"(is_)?(mask|masked|ignored?|skip|excluded?)|(no|ignore|skip|mask)_(loss|train|training)"),
    ("switch", False, r"(is_)?context_only|no_grad"),
    ("label", True, rf"{_OF}(judge?ment|evaluation)|passed|success(ful)?|upvoted|desired|is_(positive|safe)"),
    ("label", True, rf"{_OF}(labels?|feedback|verdict|thumbs?|vote|quality)|kto(_tag)?|thumbs?_up"),
    ("label", True, rf"(is_)?{_OF}(is_)?(good|correct|desirable|helpful|liked|approved|accepted|preferred|chosen)"),
    ("label", False, rf"(is_)?{_OF}(is_)?(bad|incorrect|wrong|undesirable|unhelpful|disliked|rejected)|thumbs?_down"),
    ("score", True, rf"{_OF}(score|rating|reward)s?|helpfulness|correctness"),
    ("other switch", True, r"(.*_)?(loss|masks?|masked|trainable|train|training|weights?)(_.*)?"),
    ("other switch", True, r"included?|(en|dis)abled|(only_)?last_(turn|round|reply)(_only)?"),
)
# With the words that databases and spreadsheets in other languages write for a boolean.
_YES = (
    "true|t|wahr|vrai|verdadero|yes|y|on|good|(thumbs_)?up|liked?|positive|correct|desir(able|ed)|👍|"
    "chosen|accepted|approved|preferred|helpful|pass(ed)?"
)
_NO = (
    "false|f|falsch|faux|falso|no|n|off|bad|(thumbs_)?down|disliked?|negative|incorrect|undesir(able|ed)|👎|"
    "wrong|rejected|unhelpful|poor|fail(ed)?"
)
_VERDICT = re.compile(rf"(not_)?(?:({_YES})|{_NO})(?:_(?:response|answer|reply|example))?")
_HOLDERS = ("meta", "metadata", "annotation", "annotations", "additional_kwargs", "extra", "info")
# Beside a reply with such a name, "label" is the same class as a number, and no judgement of the reply.
_CLASS_COLUMN = re.compile(r"label|class|categor|intent|sentiment|topic|emotion")


@lru_cache(maxsize=4096)
def kind_of(key: str) -> str:
    """The key's kind among `_KINDS`, or nothing."""
    if plain_name(key) in ("attention_mask", "special_tokens_mask"):  # a tokenizer's, which say nothing of the loss
        return ""
    return next((kind for kind, _, names in _KINDS if re.fullmatch(names, plain_name(key))), "")


def number(value: Any) -> float | None:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return None


def truth(value: Any) -> bool | None:
    """Yes or no, however a table spells it. None for any other value."""
    if (amount := number(value)) is not None:
        return {0.0: False, 1.0: True}.get(amount)
    word = _VERDICT.fullmatch(plain_name(value)) if isinstance(value, str) and len(value) < 30 else None
    return bool(word[2]) != bool(word[1]) if word else None


def _meaning(key: str) -> tuple[str, bool]:
    return next((kind, sense) for kind, sense, names in _KINDS if re.fullmatch(names, plain_name(key)))


def verdict(key: str, value: Any) -> bool | None:
    """Whether a switch or a label is in the reply's favour. None if it says neither."""
    kind, sense = _meaning(key)
    said = False if kind == "label" and number(value) == -1 else truth(value)
    return None if said is None else said == sense


def is_learned(key: str, value: Any, path: str) -> bool:
    """What a switch or a label says of a whole reply. One that says anything else is refused."""
    (kind, sense), said = _meaning(key), verdict(key, value)
    if plain_name(key) == "mask" and (said is None or str(value).lower() not in ("true", "false")):
        raise InvalidRow(f'"{path}" could mark what to learn or what to hide. Use "weight": 1 to learn, or 0.')
    if kind == "switch" and said is None:
        on, off = int(sense), int(not sense)
        raise InvalidRow(f'"{path}" must be {on} (learn this reply) or {off} (do not). No other weight can be applied.')
    if said is None or kind not in ("switch", "label"):
        raise InvalidRow(
            f'"{path}" looks like a score or a loss switch, and cannot be applied. '
            'Remove it, and give each whole reply that must not be learned "weight": 0.'
        )
    return said


def check_feedback(columns: dict[str, Any], picked: str | None) -> list[str]:
    """Refuse a row or leave it out, or return the columns that were honoured.

    `columns` are those that no option names, and `picked` is the column that the user named as the reply.
    """
    reply = plain_name(picked).partition(".")[0] if picked else None
    if reply and (REJECTED.fullmatch(reply) or _lost(reply, columns)):
        raise LeftOut(LABELLED_BAD)
    honoured = []
    for path, key, value in marks(columns):
        kind = kind_of(key)
        listed, said, amount = isinstance(value, list | dict), truth(value), number(value)
        if kind in ("switch", "other switch"):
            if listed or said is not None or (kind == "switch" and amount is not None):
                if not is_learned(key, value, path):
                    raise LeftOut(SWITCHED_OFF)
                honoured.append(path)
        elif reply and _CLASS_COLUMN.search(reply) and (kind == "score" or "label" in plain_name(key)):
            continue
        elif said is not None or (amount is not None and (kind == "score" or amount == -1)) or "kto" in key.lower():
            if not reply:
                raise InvalidRow(
                    f'"{path}" marks replies as good or bad, as in KTO and other preference data, which supervised '
                    "training cannot use as it is. Label every row true or false and pass --objective kto, or name "
                    "the replies' column with --completion-column: those marked false, bad or 0 are then left out."
                )
            good = bool(said or (amount or 0) > 0) if kind == "score" else is_learned(key, value, path)
            if not good:
                raise LeftOut(LABELLED_BAD)
            honoured += [path] * (kind == "label")
        elif isinstance(value, list) and any(isinstance(item, bool) for item in value):
            raise InvalidRow(f'"{path}" marks several replies or steps as good or bad. Keep the good, and remove it.')
    return honoured


def refuse_pairs(columns: dict[str, Any]) -> None:
    sides = [name for name in columns if _is_pair_column(name)]
    if len(sides) > 1 or any(
        re.search("chosen|rejected|preferred_", _last(n)) and truth(columns[n]) is None for n in sides
    ):
        better = next((name for name in sides if CHOSEN.fullmatch(_last(name))), "COLUMN")
        raise InvalidRow(
            f'this is preference data ("{sides[-1]}"), which supervised training cannot use as it is. '
            "Pass --objective dpo, or to learn the preferred replies alone, name their column: "
            f"--completion-column {better}."
        )


@lru_cache(maxsize=4096)
def _last(path: str) -> str:
    return plain_name(path).rpartition(".")[2]


@lru_cache(maxsize=4096)
def _is_pair_column(name: str) -> bool:
    return any(pattern.fullmatch(_last(name)) for pattern in (CHOSEN, REJECTED, NUMBERED)) or _last(name) in WINNERS


def _lost(reply: str, columns: dict[str, Any]) -> bool:
    """Whether the winner is a column like `reply`: response_b where the reply is response_a."""
    winners = [plain_name(str(value)).rpartition("_")[2] for name, value in columns.items() if _last(name) in WINNERS]
    return any(f"{reply.rpartition('_')[0]}_{side}" in map(plain_name, columns) for side in winners)


def marks(columns: dict[str, Any]) -> Iterator[tuple[str, str, Any]]:
    """The path, key and value of each switch, label and score, also one level down: {"feedback": {"rating": 0}}."""
    for path, value in columns.items():
        key = _last(path)
        if key in ("chosen", "rejected") and not isinstance(value, bool):  # a reply, even if it is "yes" or "0"
            continue
        if not (kind_of(key) or key in _HOLDERS) or not is_filled(value := structure(value)):
            continue
        if isinstance(value, dict) and "switch" not in kind_of(key):
            judges = kind_of(key) or key.startswith("annotation")
            for inner, item in value.items():
                # Metadata often has scores, such as a search's, that say nothing of the reply.
                if (kind := kind_of(inner)) and is_filled(item) and (kind != "score" or judges):
                    yield f"{path}.{inner}", str(inner), item
        elif kind_of(key):
            yield path, key, value
