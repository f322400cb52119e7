"""The repairs that a finding may propose."""

from dataclasses import dataclass
from typing import Any

from validate_model.schema.problems import KeyPath
from validate_model.schema.snapshot import CONFIG, INDEX


@dataclass(frozen=True)
class SetKeys:
    changes: dict[KeyPath, Any]
    file: str = CONFIG


@dataclass(frozen=True)
class StripByteOrderMark:
    file: str


@dataclass(frozen=True)
class RebuildIndex:
    shards: tuple[str, ...]
    file: str = INDEX


Edit = SetKeys | StripByteOrderMark | RebuildIndex
