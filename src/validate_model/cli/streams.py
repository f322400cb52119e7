"""Standard streams that print no secret, and whose closing has no effect on the verdict."""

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
    """Replace stdout and stderr with streams that ignore a reader who has gone."""
    # A closed descriptor would be given to the next file or socket that is opened.
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(spare)
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        raw = io.BufferedWriter(_IgnoringClosedPipe(descriptor, "w", closefd=False))
        encoding = getattr(getattr(sys, name), "encoding", None)
        setattr(sys, name, io.TextIOWrapper(raw, encoding, "backslashreplace", line_buffering=True))


class WithoutSecrets:
    """A text stream that hides secrets, for messages that others write, such as Typer's."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        """Write text, with its secrets hidden."""
        self._stream.write(redact(text) if text else text)
        return len(text)

    def __getattr__(self, name: str) -> Any:
        if name == "buffer":  # Typer would write to it, and so pass us by
            raise AttributeError(name)
        return getattr(self._stream, name)
