"""``--explain`` on the command line, where the text may be a log of any size on stdin."""

import sys
from typing import BinaryIO

from validate_model.api.explain import explain
from validate_model.api.pasted_errors import LONGEST_TEXT


def print_explanation(text: str) -> None:
    """Explain a rule or an error message; ``-`` stands for standard input."""
    print(explain(text_to_explain(text)), end="")


def text_to_explain(given: str) -> str:
    """The text of ``--explain``, which for ``-`` is read from standard input."""
    return _end_of_log(sys.stdin.buffer) if given == "-" else given


def _end_of_log(log: BinaryIO) -> str:
    """Read a stream, and keep only its end, where the error is."""
    tail = b""
    while chunk := log.read(LONGEST_TEXT):
        tail = (tail + chunk)[-LONGEST_TEXT:]
    text = tail.decode(errors="replace")
    # The cut may fall inside a character. UTF-16 decodes, but with a NUL beside each letter.
    if "\ufffd" in text[3:] or "\0" in text:
        print(
            "note: the log is not UTF-8, so its message may go unrecognised; save it as UTF-8",
            file=sys.stderr,
        )
    return text
