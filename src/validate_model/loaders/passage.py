"""The user's own text, on which losses and divergences are measured."""

import sys
from pathlib import Path

from validate_model.schema.errors import UsageError

# Far more than fill the tokens that are scored.
_MOST_CHARACTERS = 200_000


def read_passage(name: str) -> str:
    advice = "save it as plain text in UTF-8"
    source = sys.stdin.fileno() if name == "-" else Path(name).expanduser()
    try:
        with open(source, encoding="utf-8-sig", closefd=name != "-") as file:
            text = file.read(_MOST_CHARACTERS)
    except OSError as error:
        raise UsageError(f"--text: cannot read {name[:200]}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError(f"--text: {name} is not UTF-8; {advice}") from None
    if "\0" in text or text.startswith(("{\\rtf", "%PDF")):
        raise UsageError(f"--text: {name} is not plain text; {advice}")
    if not text.strip():
        raise UsageError(f"--text: {name} is empty")
    return text.strip()
