"""Teach a model to answer in one word, from two rewards and no example replies.

python recipes/rewards.py [MODEL]

The command line can use the same functions: --reward recipes/rewards.py:names_the_city recipes/rewards.py:brevity
"""

import sys
from itertools import product
from typing import Any

import lora_ffn

NAMES = ["Tom", "Mara", "Ivan", "Lena", "Omar", "Rosa", "Hugo", "Nina"]
CITIES = ["Cairo", "Oslo", "Lima", "Rome", "Tokyo", "Paris", "Delhi", "Berlin", "Madrid", "Dublin"]


def names_the_city(completions: list[str], city: list[str], **_: Any) -> list[float]:
    """A reward gets the replies, and each column of their rows by its name. It returns a score for each reply."""
    return [float(right in reply) for reply, right in zip(completions, city, strict=True)]


def brevity(completions: list[str], **_: Any) -> list[float]:
    """Partial credit gives the model a slope to climb before any reply is perfect."""
    return [1 / max(1, len(reply.split())) for reply in completions]


if __name__ == "__main__":
    rows = [
        {"prompt": f"{name} lives in {city}. Where does {name} live?", "city": city}
        for name, city in product(NAMES, CITIES)
    ]
    lora_ffn.finetune(
        model=sys.argv[1] if sys.argv[1:] else None,
        data=rows,
        reward=[names_the_city, brevity],
        reward_weights=[0.7, 0.3],
        max_new_tokens=12,
        max_steps=10,
    )
