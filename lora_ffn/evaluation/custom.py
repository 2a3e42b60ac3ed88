"""A user's own metric: a function of one reply, which returns a figure or a dict of several."""

import inspect
import math
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from lora_ffn.errors import LoraFfnError
from lora_ffn.evaluation.metrics import Measured, mean_where
from lora_ffn.terminal import printable, shortened

Function = Callable[..., float | Mapping[str, float | None]]
"""`f(prediction: str, references: list[str])`. It also gets the `prompt`, if it has a parameter of that name."""


def check_signature(name: str, function: Function) -> None:
    try:
        inspect.signature(function).bind("", [], **_prompt(function, ""))
    except TypeError:
        raise LoraFfnError(
            f'The metric "{name}" must take (prediction, references), and may take prompt. '
            "Pass a function of whole batches as --reward."
        ) from None


def _prompt(function: Function, prompt: str) -> dict[str, str]:
    return {"prompt": prompt} if "prompt" in inspect.signature(function).parameters else {}


def score_function(
    name: str,
    function: Function,
    prompts: Sequence[str],
    texts: Sequence[str],
    references: Sequence[Sequence[str]],
    units: Sequence[int],
) -> Measured:
    """The mean of each figure, over the replies that have it. Those of a dict are called "name/key"."""
    found = [_figures(name, function, *row) for row in zip(prompts, texts, references, strict=True)]
    rows = {key: [figures.get(key) for figures in found] for key in dict.fromkeys(key for own in found for key in own)}
    if not rows:
        raise LoraFfnError(f'The metric "{name}" returned no figure for any reply.')
    return Measured({key: mean_where(values, units) for key, values in rows.items()}, rows)


def _figures(name: str, function: Function, prompt: str, text: str, references: Sequence[str]) -> dict[str, float]:
    try:
        result = function(text, list(references), **_prompt(function, prompt))
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)[1:]
        own = [f" ({frame.filename}, line {frame.lineno})" for frame in frames if frame.filename == frames[0].filename]
        raise LoraFfnError(
            f'The metric "{name}" failed on the reply {_shown(text)} to {_shown(prompt)}: '
            f"{type(error).__name__}: {printable(str(error))}{''.join(own[-1:])}."
        ) from error
    if isinstance(result, Mapping):
        figures = {f"{name}/{key}": value for key, value in result.items() if value is not None}
    else:
        figures = {name: result}
    try:
        if all(map(math.isfinite, figures.values())):
            return {key: float(value) for key, value in figures.items()}
    except (TypeError, ValueError, OverflowError, RuntimeError):
        pass
    raise LoraFfnError(
        f'The metric "{name}" returned {_shown(result)} for the reply {_shown(text)}. '
        "It must return a finite number, or a dict of them."
    )


def _shown(value: Any) -> str:
    return printable(shortened(repr(value), 60))
