"""The float16 maximum, and the formatting and parsing of byte sizes such as ``16GB``."""

import re

from validate_model.schema.errors import UsageError

FLOAT16_MAX = 65_504.0
_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)


def size_in_words(count: float) -> str:
    """Write a number of bytes as in ``19.5 GB``."""
    for unit, factor in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= factor:
            return f"{count / factor:,.1f} {unit}"
    return f"{count:.0f} B"


def bytes_in(text: str) -> int:
    """Parse a size such as ``16GB`` or ``512MiB``. Raises ``UsageError`` for any other text."""
    match = _SIZE.fullmatch(text.strip())
    if match is None:
        raise UsageError(f"{text!r} is not a size such as 16GB or 512MiB")
    if text.strip()[-1].isdigit() and float(match[1]) < 1e6:
        raise UsageError(f"{text.strip()} would be bytes; give a unit, as in {text.strip()}GB")
    power = " kmgt".index((match[2] or " ").lower())
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)
