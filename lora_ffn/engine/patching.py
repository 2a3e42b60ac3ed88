"""Replace parts of a model for the length of a `with` block."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

Patch = tuple[Any, str, Any]  # an object, the name of an attribute, and its value for the time being


@contextmanager
def patched(patches: Iterable[Patch]) -> Iterator[None]:
    """Set instance attributes, and afterwards leave each object exactly as it was."""
    absent = object()
    undo = []
    try:
        for owner, name, value in patches:
            attributes = owner.__dict__
            undo.append((attributes, name, attributes.get(name, absent)))
            attributes[name] = value
        yield
    finally:
        for attributes, name, value in reversed(undo):
            if value is absent:
                del attributes[name]
            else:
                attributes[name] = value
