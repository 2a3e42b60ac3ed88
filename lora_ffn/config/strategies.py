"""Which matrices each strategy adapts, in a block `down(act(gate(x)) * up(x))`."""

from typing import Literal

Role = Literal["gate", "up", "down", "attention"]
Strategy = Literal["full", "gate_up", "minimal", "minimal_up", "down", "attention", "all_linear"]

STRATEGIES: dict[Strategy, tuple[Role, ...]] = {
    "full": ("gate", "up", "down"),
    "gate_up": ("gate", "up"),
    "minimal": ("gate",),
    "minimal_up": ("up",),
    "down": ("down",),
    "attention": ("attention",),
    "all_linear": ("gate", "up", "down", "attention"),
}

# Meta's checkpoints number up and down the other way round, so code uses roles and only reports use these.
SYMBOLS: dict[Role, str] = {"gate": "W₁", "up": "W₂", "down": "W₃"}
