"""Wrappers for stdout and stderr that redact secrets and tolerate a closed pipe."""

import errno
import io
import os
import sys
from typing import Any, TextIO

from validate_model.schema.secrets import redact


class _IgnoringClosedPipe(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EBADF, errno.EIO):  # EIO: a lost terminal
                raise
            return len(data)


def tolerate_closed_streams() -> None:
    """Replace stdout and stderr with streams that ignore a closed pipe or terminal."""
    # Open /dev/null on any closed standard descriptor, or the next file or socket would reuse it.
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(spare)
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        raw = io.BufferedWriter(_IgnoringClosedPipe(descriptor, "w", closefd=False))
        encoding = getattr(getattr(sys, name), "encoding", None)
        setattr(sys, name, io.TextIOWrapper(raw, encoding, "backslashreplace", line_buffering=True))


class WithoutSecrets:
    """A text stream that redacts secrets, including in messages from libraries such as Typer."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        """Write text, with its secrets hidden."""
        self._stream.write(redact(text) if text else text)
        return len(text)

    def __getattr__(self, name: str) -> Any:
        if name == "buffer":  # Typer would write to the buffer, bypassing redaction
            raise AttributeError(name)
        return getattr(self._stream, name)
