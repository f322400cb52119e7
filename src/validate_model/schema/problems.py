"""What parsing found wrong with a JSON file, before any runtime is considered."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

KeyPath = tuple[str, ...]
REMOVE = object()
# Departures from standard JSON that leave the content unambiguous, so that checking goes on.
Dialect = Literal["bom", "encoding", "comment", "trailing-comma", "python-literal", "non-finite"]
# `inexact` is 8.0 for 8, which some runtimes accept.
ProblemKind = (
    Dialect | Literal["syntax", "duplicate", "type", "quoted", "inexact", "value", "limit"]
)


# Problems of these kinds look wrong, but only a trial load shows whether the runtime fails on them.
SUSPECT = ("type", "quoted", "value")


@dataclass(frozen=True)
class Problem:
    """One thing that is wrong with a JSON file, with its place."""

    kind: ProblemKind
    message: str
    path: KeyPath = ()
    line: int | None = None
    fix: str | None = None
    plain_value: Any = None
    # For a syntax problem: what the file holds in place of a JSON object, where that is known.
    holds: Literal["lfs-pointer", "other-json"] | None = None

    @property
    def subject(self) -> str | None:
        return dotted(self.path) or None


def dotted(path: KeyPath) -> str:
    """Join a key path, as in ``text_config.hidden_size``."""
    return ".".join(path)


def show_value(value: Any, limit: int = 80) -> str:
    """A value as JSON spells it, cut to fit in a message."""
    text = json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= limit else text[: limit - 3] + "..."


def value_at(document: Any, path: KeyPath, default: Any = None) -> Any:
    """The value at a key path of nested dicts, or ``default``."""
    for key in path:
        if not isinstance(document, dict) or key not in document:
            return default
        document = document[key]
    return document


def with_changes(document: dict[str, Any], changes: Mapping[KeyPath, Any]) -> dict[str, Any]:
    """Copy a dict with each key path set to its value, or removed where that is ``REMOVE``."""
    result = dict(document)
    for path, value in changes.items():
        parent = result
        for key in path[:-1]:
            child = parent.get(key)
            parent[key] = parent = dict(child) if isinstance(child, dict) else {}
        if value is REMOVE:
            parent.pop(path[-1], None)
        else:
            parent[path[-1]] = value
    return result
