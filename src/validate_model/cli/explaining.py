"""``--explain`` on the command line, where the text may be a log of any size on stdin."""

import sys
from typing import BinaryIO

from validate_model.api.explain import LONGEST_TEXT, explain


def print_explanation(text: str) -> None:
    """Explain a rule or an error message; ``-`` stands for standard input."""
    print(explain(_end_of_log(sys.stdin.buffer) if text == "-" else text), end="")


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
