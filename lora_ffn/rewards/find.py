"""From the names in --reward to functions. A user's code is loaded here, and only from the user's own options."""

import sys
import traceback
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from lora_ffn.config.objective import RewardOptions
from lora_ffn.data.build import quoted
from lora_ffn.data.corpus import Corpus
from lora_ffn.errors import LoraFfnError, did_you_mean
from lora_ffn.rewards.builtin import COMPARISONS, FORMS
from lora_ffn.rewards.reward import Function, Reward, place_of
from lora_ffn.terminal import counted, printable

CHECKED_ROWS = 10_000  # for the columns that a function needs
_KINDS = "exact_match, final_number, regex:PATTERN, json, json:SCHEMA_FILE or FILE.py:FUNCTION"


def find_rewards(options: RewardOptions, functions: Mapping[str, Function]) -> list[Reward]:
    """`functions` are those that a caller passed as objects, by the names that stand for them in `options`."""
    if not options.reward:
        raise LoraFfnError(f"Pass --reward with {_KINDS}. It is never taken from a run folder, because it runs code.")
    weights = options.reward_weights or [1.0] * len(options.reward)
    if len(weights) != len(options.reward):
        raise LoraFfnError(
            f"--reward-weights has {counted(len(weights), 'weight')} for {counted(len(options.reward), 'reward')}. "
            "Give one for each."
        )
    if not any(weights):
        raise LoraFfnError("--reward-weights are all 0, so every reply would score the same.")
    load, rewards = cache(_module), dict[str, Reward]()
    for spec, weight in zip(options.reward, weights, strict=True):
        name, colon, argument = spec.partition(":")
        if spec in functions:
            name, function, builtin = spec.removeprefix("<").partition(">")[0], functions[spec], False
        elif spec in COMPARISONS:
            function, builtin = COMPARISONS[spec][0], True
        elif name in FORMS:
            function, builtin = FORMS[name](argument), True
        elif colon and name not in COMPARISONS:
            source, _, name = spec.rpartition(":")
            function, builtin = _function(load(source), source, name), False
        else:
            hint = did_you_mean(name, [*COMPARISONS, *FORMS])
            raise LoraFfnError(f'There is no reward "{printable(spec)}".{hint} Pass {_KINDS}.')
        unique = next(key for key in (name, *(f"{name}_{n + 2}" for n in range(len(rewards)))) if key not in rewards)
        rewards[unique] = Reward(unique, function, weight, builtin)
    return list(rewards.values())


def load_function(spec: str, flag: str) -> Any:
    """The function that FILE.py:FUNCTION or MODULE:FUNCTION names, as the value of this `flag`."""
    source, _, name = spec.rpartition(":")
    return _function(_module(source, flag), source, name, flag)


def _module(source: str, flag: str = "--reward") -> ModuleType:
    path = Path(source).expanduser().resolve()
    if source.endswith(".py") and not path.is_file():
        raise LoraFfnError(f"{flag}: there is no file {printable(source)}.")
    try:
        if not source.endswith(".py"):
            return import_module(source)
        spec = spec_from_file_location(f"lora_ffn_reward_{path.stem}", path)
        assert spec
        module = sys.modules[spec.name] = module_from_spec(spec)
        if str(path.parent) not in sys.path:  # so that it can import the files beside it, as a script can
            sys.path.append(str(path.parent))
        # From its source: cached bytecode misses an edit that keeps the file's size within the same second.
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
        return module
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        problem = printable(f"{source}{f', line {lines[-1]}' if lines else ''}: {type(error).__name__}: {error}")
        raise LoraFfnError(f"{flag}: cannot load {problem}.") from error


def _function(module: ModuleType, source: str, name: str, flag: str = "--reward") -> Any:
    if not callable(function := getattr(module, name, None)):
        known = [key for key, value in vars(module).items() if callable(value)]
        raise LoraFfnError(
            f'{flag}: {printable(source)} has no function "{printable(name)}".{did_you_mean(name, known)}'
        )
    return function


def check_rows(rewards: list[Reward], rows: Corpus) -> None:
    """Refuse, before any weights load, rows that lack what a reward reads."""
    for reward in rewards:
        missing, seen = set(reward.needed_columns), set[str]()
        for index in range(0, len(rows), 1 + len(rows) // CHECKED_ROWS):
            if not missing:
                break
            seen.update(rows.conversation(index).columns)
            missing -= seen
        if name := min(missing, default=None):
            raise LoraFfnError(
                f'The reward {reward.name} takes "{name}", and the rows have no such column.{did_you_mean(name, seen)} '
                f"It gets prompts, completions, completion_ids and the columns {quoted(sorted(seen))}."
            )
        if reward.builtin and reward.name in COMPARISONS:
            _, is_usable, what = COMPARISONS[reward.name]
            for index in range(len(rows)):
                row = rows.conversation(index)
                if not is_usable(row.answer.strip()):
                    raise LoraFfnError(
                        f"The reward {reward.name} needs {what} in every row, and "
                        f"{place_of(row, rows.indices[index] + 1)} has none. Add it, or name its column with "
                        "--completion-column."
                    )
