"""Check whether a text contains a user's error message, despite different paths and sizes."""

import re

_TYPE = re.compile(r"\b\w+(?:Error|Exception): ")
_QUOTED_OR_PATH = re.compile(r"'[^']*'|\S*/\S*")


def words_of(text: str) -> set[str]:
    """Return the text's words of three or more letters, in lower case."""
    return set(re.findall(r"[a-z]{3,}", text.lower()))


def shows_error(text: str, error: str) -> bool:
    """Whether ``text`` has every word of an error message, ignoring quoted values and paths."""
    message = _TYPE.split(error)[-1]
    # A KeyError's message is nothing but a quoted value.
    words = words_of(_QUOTED_OR_PATH.sub("", message)) or words_of(message)
    return bool(words) and words <= words_of(text)
