"""Pure tensor functions that run eagerly, or as one compiled kernel each while `compiling` is on.

Only such leaves are compiled, never the model: each pass installs new closures in that.
"""

from collections.abc import Callable
from functools import cache, wraps
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

compiling = SimpleNamespace(on=False)  # not a context variable, because a GPU's backward pass has its own thread
TYPICAL_TOKENS = 2048  # kernels are laid out for so many, whatever the first call has


def compilable[F: Callable[..., Any]](function: F) -> F:
    """For a function that records no gradient. Each argument with several dimensions has the tokens as its first."""
    compiled = cache(lambda: torch.compile(function, dynamic=False))

    @wraps(function)
    def call(*arguments: Any) -> Any:
        if not compiling.on or len(arguments[0]) < 2:
            return function(*arguments)
        with torch.no_grad():
            return compiled()(*map(_with_any_tokens, arguments))

    return call  # type: ignore[return-value]


def _with_any_tokens(argument: Any) -> Any:
    if not isinstance(argument, Tensor):
        return argument
    argument = argument.detach()  # which hides what it is a view of, and whether it needs a gradient
    if argument.ndim > 1:
        torch._dynamo.mark_dynamic(argument, 0, hint_override=TYPICAL_TOKENS)
    return argument
