"""Progress on stderr: one changing line on a terminal, and a line now and then in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from validate_model.reports.wording import printable
from validate_model.schema.progress import NOTE

_LOG_EVERY_SECONDS = 10.0


@contextmanager
def showing_progress() -> Iterator[Callable[[str], None]]:
    """Yield a progress callback that writes to stderr, for the length of a block."""
    if not sys.stderr.isatty():
        yield _logger()
        return
    from rich.console import Console
    from rich.text import Text

    console = Console(stderr=True)
    with console.status("starting") as status:

        def show(message: str) -> None:
            if message.startswith(NOTE):
                console.print(Text(printable(message)))
            else:
                status.update(Text(printable(message)))

        yield show


def _logger() -> Callable[[str], None]:
    last = time.monotonic()

    def log(message: str) -> None:
        nonlocal last
        if message.startswith(NOTE) or time.monotonic() - last > _LOG_EVERY_SECONDS:
            last = time.monotonic()
            print(printable(message), file=sys.stderr, flush=True)

    return log
