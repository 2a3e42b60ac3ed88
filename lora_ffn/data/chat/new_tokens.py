"""The tokens that --train-tokens names."""

import copy
from collections.abc import Sequence
from typing import Any

from tokenizers import AddedToken

from lora_ffn.errors import LoraFfnError
from lora_ffn.terminal import printable


def with_tokens(tokenizer: Any, spellings: Sequence[str]) -> tuple[Any, list[int]]:
    """A copy of `tokenizer` in which each spelling is one token, and their ids.

    A new token that the chat template writes is special, so a message cannot forge it. Others are ordinary text.
    """
    tokenizer, ids = copy.deepcopy(tokenizer), []
    for spelling in spellings:
        if not spelling.strip():
            raise LoraFfnError("--train-tokens holds a blank token. Remove it.")
        own = tokenizer.encode(spelling, add_special_tokens=False)
        if len(own) != 1 or tokenizer.decode(own) != spelling:
            special = spelling in str(tokenizer.chat_template)
            tokenizer.add_tokens(AddedToken(spelling, special=special, normalized=False), special_tokens=special)
            own = [tokenizer.convert_tokens_to_ids(spelling)]
        if tokenizer.decode(own) != spelling:  # a byte-level decoder reads letters such as é as single bytes
            raise LoraFfnError(
                f'--train-tokens: this tokenizer would write "{printable(spelling)}" back as other text. '
                "Spell the token in ASCII."
            )
        ids += own
    return tokenizer, sorted(set(ids))
