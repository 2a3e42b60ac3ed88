"""The weights that can take an adapter, described without torch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from lora_ffn.config.strategies import Role


@dataclass(frozen=True)
class Size:
    """A dimension, and its name in formulas."""

    symbol: str
    value: int


@dataclass(frozen=True)
class Matrix:
    """A weight that can take an adapter."""

    layer: int
    path: str
    """The module's name in the bare model, or the parameter's for stacked experts."""
    roles: tuple[Role, ...]
    """Two, for a fused gate and up."""
    d_in: Size
    d_out: Size
    """The rows of one role."""
    experts: int = 0
    """How many matrices are stacked in this one parameter. 0 for an ordinary linear layer."""
    masked: Role | None = None
    """The half of a fused matrix whose rows of B are stored but stay zero."""

    @property
    def copies(self) -> int:
        return self.experts or 1

    @property
    def rows(self) -> int:
        """The rows that the adapter changes."""
        return len(self.roles) * self.d_out.value

    @property
    def stored_rows(self) -> int:
        return self.rows + (self.d_out.value if self.masked else 0)

    def only(self, roles: Sequence[Role]) -> "Matrix":
        """This matrix with the roles outside `roles` masked."""
        masked = next((role for role in self.roles if role not in roles), None)
        return replace(self, roles=tuple(role for role in self.roles if role in roles), masked=masked)
