"""Ctrl-C and SIGTERM: abandon the step at its next layer, so that there is time to save."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch

from lora_ffn.errors import LoraFfnError
from lora_ffn.training.loop import Abandoned, Trainer


class Interrupted(LoraFfnError):
    """A signal stopped the run, and its last completed step is saved."""


@dataclass
class Stop:
    requested: bool = False


@contextmanager
def stopping_on_signals(trainer: Trainer) -> Iterator[Stop]:
    """The handler only takes note, so a signal can break neither into the optimizer's update nor into a save."""
    stop = Stop()

    def note(*_: object) -> None:
        stop.requested = True

    def poll() -> None:
        requested = stop.requested
        if trainer.engine.sharded:  # the next layer needs every process, so all must leave at the same one
            votes = torch.tensor(float(requested), device=trainer.world.device)
            trainer.world.add_up([votes])
            requested = bool(votes)
        if requested:
            raise Abandoned

    with ExitStack() as undo:
        undo.callback(setattr, trainer.engine, "poll", trainer.engine.poll)
        trainer.engine.poll = poll
        if threading.current_thread() is threading.main_thread():  # only there does Python take handlers
            for number in (signal.SIGINT, signal.SIGTERM):
                undo.callback(signal.signal, number, signal.signal(number, note) or signal.SIG_DFL)
        yield stop
