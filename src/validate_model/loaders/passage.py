"""Read the files that ``--text`` and ``--data`` name, on which the loss is measured."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TextIO

from validate_model.schema.errors import UsageError

# This is far more text than is ever scored, so the rest of a large file is not read.
_MAX_CHARACTERS = 200_000


def read_passage(name: str) -> str:
    """Read the file that ``--text`` names."""
    return _read_text_file(name, "--text", lambda file: file.read(_MAX_CHARACTERS)).strip()


def read_rows(name: str) -> tuple[Any, ...]:
    """Read the first rows of the JSONL file that ``--data`` names."""
    text, rows = (
        _read_text_file(name, "--data", lambda file: "".join(file.readlines(_MAX_CHARACTERS))),
        [],
    )
    for number, line in enumerate(text.split("\n"), 1):
        try:
            rows += [json.loads(line)] if line.strip() else []
        except (ValueError, RecursionError):
            advice = "it takes one JSON object a line, and --text takes plain text"
            raise UsageError(f"--data: line {number} of {name} is not JSON; {advice}") from None
    return tuple(rows)


def _read_text_file(name: str, flag: str, read: Callable[[TextIO], str]) -> str:
    advice = "save it as plain text in UTF-8"
    source = sys.stdin.fileno() if name == "-" else Path(name).expanduser()
    try:
        with open(source, encoding="utf-8-sig", closefd=name != "-") as file:
            text = read(file)
    except OSError as error:
        raise UsageError(f"{flag}: cannot read {name[:200]}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError(f"{flag}: {name} is not UTF-8; {advice}") from None
    if "\0" in text or text.startswith(("{\\rtf", "%PDF")):
        raise UsageError(f"{flag}: {name} is not plain text; {advice}")
    if not text.strip():
        raise UsageError(f"{flag}: {name} is empty")
    return text
