"""Find the JSON problems in a repo's settings files."""

from collections.abc import Iterator
from dataclasses import dataclass

from validate_model.analysis.repo.weight_files import Unreadable
from validate_model.runtimes.registry import Runtime
from validate_model.schema.json_text import read_object
from validate_model.schema.problems import Problem
from validate_model.schema.snapshot import Snapshot


@dataclass(frozen=True)
class JsonFlaw:
    """A problem with one of the repo's JSON files.

    ``readers`` are the runtimes that open the file; they may skip it if it is not JSON.
    """

    file: str
    problem: Problem
    readers: tuple[Runtime, ...]
    skipped_in_silence: bool = False


@dataclass(frozen=True)
class NoConfig:
    """The repo has no ``config.json``."""


def flaws_in(snapshot: Snapshot, name: str, readers: tuple[Runtime, ...]) -> Iterator[object]:
    """Yield what is wrong with one JSON file of a repo."""
    if name in snapshot.unreadable:
        yield Unreadable(name, snapshot.unreadable[name])
    elif name in snapshot.contents:
        yield from (
            JsonFlaw(name, p, readers) for p in read_object(snapshot.contents[name]).problems
        )
