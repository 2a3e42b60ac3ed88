"""SIGTERM as an exception, so that clean-up runs."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def unwinding_on_sigterm() -> Iterator[None]:
    """By default that signal ends the process on the spot, leaving drafts behind and requests unanswered."""
    with ExitStack() as undo:
        if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            undo.callback(signal.signal, signal.SIGTERM, signal.SIG_DFL)
        yield
