"""A status line while replies are generated or scored."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.text import Text


@contextmanager
def status_line() -> Iterator[Callable[[str], None]]:
    """A spinner on a terminal's standard error. It starts at the first report, once loading has had its say."""
    status = Console(stderr=True).status("")

    def report(line: str) -> None:
        status.update(Text(line))
        status.start()

    try:
        yield report
    finally:
        status.stop()
