"""The input of a check: the caller's options, and the facts known before any stage runs."""

from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from validate_model.schema.options import Options

T = TypeVar("T")


@dataclass(frozen=True)
class Request:
    """The options of a check, and the ``facts`` that its evidence starts with."""

    options: Options = field(default_factory=Options)
    facts: tuple[object, ...] = ()

    def plus(self, *facts: object) -> "Request":
        """Return the request with further facts."""
        return replace(self, facts=(*self.facts, *facts))

    def with_options(self, **changes: Any) -> "Request":
        """Return the request with some options changed."""
        return replace(self, options=replace(self.options, **changes))

    def get(self, kind: type[T]) -> T | None:
        """Return the latest fact of a type; None if there is none."""
        return next((fact for fact in reversed(self.facts) if isinstance(fact, kind)), None)


@dataclass(frozen=True)
class Offline:
    """Marks a check that reads Hub repos only from the local cache."""


@dataclass(frozen=True)
class PlotsMemory:
    """Marks a check whose report plots peak memory against context length, so needs the curve."""


@dataclass(frozen=True)
class ForRepair:
    """Marks a check that plans a repair. It runs extra trials to prove an edit is the only fix."""


@dataclass(frozen=True)
class SourceScores:
    """A ``folder`` that caches the outputs of the ``--against`` model, for reuse across targets."""

    folder: str


@dataclass(frozen=True)
class PublishedAs:
    """The Hub repo that the folder is about to be uploaded to. The check uses this ``name``."""

    name: str


@dataclass(frozen=True)
class CopiedFrom:
    """The ``name`` of the model that a repaired copy was made from."""

    name: str


@dataclass(frozen=True)
class AppliedAdapter:
    """The adapter that the user asked about, while its base model is examined."""

    name: str


@dataclass(frozen=True)
class ErrorToReproduce:
    """Marks a check that tries to reproduce an error. ``text`` is what the user pasted."""

    text: str
