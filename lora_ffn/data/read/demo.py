"""The demo task: a café order in plain words becomes one line for the till.

The rows are generated here, from model-written phrases and a fixed seed.
"""

import random

ROWS = 300
OPENINGS = ("Can I get", "I'd like", "Could I have", "I'll take", "We need", "Please make", "Just", "Hi, give me")
COUNTS = {"one": 1, "two": 2, "three": 3, "four": 4, "five": 5}
SIZES = {"small": "S", "medium": "M", "large": "L"}
DRINKS = ("latte", "mocha", "coffee", "tea", "cappuccino", "cocoa")
MILKS = {" with oat milk": "oat", " with soy milk": "soy", " with almond milk": "almond", ", no milk": "none"}


def demo_rows() -> list[dict[str, str]]:
    """Distinct rows such as "I'd like two large lattes with oat milk" -> "2 x latte | size=L | milk=oat"."""
    draw = random.Random(0).choice
    rows: dict[str, str] = {}
    while len(rows) < ROWS:
        opening, number, size, drink, milk = (draw(list(words)) for words in (OPENINGS, COUNTS, SIZES, DRINKS, MILKS))
        plural = "s" if COUNTS[number] > 1 else ""
        stop = "?" if opening.startswith(("Can", "Could")) else "."
        request = f"{opening} {number} {size} {drink}{plural}{milk}{stop}"
        rows[request] = f"{COUNTS[number]} x {drink} | size={SIZES[size]} | milk={MILKS[milk]}"
    return [{"prompt": prompt, "completion": completion} for prompt, completion in rows.items()]
