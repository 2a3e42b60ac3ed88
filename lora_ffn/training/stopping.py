"""Ctrl-C and SIGTERM: abandon the step at its next layer, so that there is time to save."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from lora_ffn.distributed.world import World
from lora_ffn.engine.base import Abandoned, Engine
from lora_ffn.errors import LoraFfnError
from lora_ffn.terminal import quote


class Interrupted(LoraFfnError):
    """A signal stopped the run, and its last completed step is saved."""

    @classmethod
    def after(cls, steps: int, output: Path) -> "Interrupted":
        saved = f"Step {steps} is saved" if steps else "No step was completed"
        return cls(
            f"Stopped by a signal. {saved}. To continue, repeat the command with --resume --output {quote(output)}"
        )


@dataclass
class Stop:
    requested: bool = False


@contextmanager
def stopping_on_signals(engine: Engine, world: World) -> Iterator[Stop]:
    """The handler only takes note, so a signal can break neither into the optimizer's update nor into a save."""
    stop = Stop()

    def note(*_: object) -> None:
        stop.requested = True

    def poll() -> None:
        requested = stop.requested
        if engine.sharded:  # the next layer needs every process, so all must leave at the same one
            votes = torch.tensor(float(requested), device=world.device)
            world.all_reduce([votes])
            requested = bool(votes)
        if requested:
            raise Abandoned

    with ExitStack() as undo:
        undo.callback(setattr, engine, "poll", engine.poll)
        engine.poll = poll
        if threading.current_thread() is threading.main_thread():  # only there does Python take handlers
            for number in (signal.SIGINT, signal.SIGTERM):
                undo.callback(signal.signal, number, signal.signal(number, note) or signal.SIG_DFL)
        yield stop
