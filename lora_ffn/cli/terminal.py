"""Replies and prompts, made safe to print."""

import re

# Control characters but tab and line feed, and the marks that reorder text. Joiners and wide spaces are ordinary text.
_CODES = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def without_codes(text: str) -> str:
    """`text`, with whatever a terminal would act on spelt out."""
    return _CODES.sub(lambda code: repr(code[0])[1:-1], text)
