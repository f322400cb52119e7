"""What starts a check: the caller's options, and the facts that are known before any stage runs."""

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
    """Hub repos are read from the cache alone."""


@dataclass(frozen=True)
class PlotsMemory:
    """The report plots the peak against the context, so the whole curve is needed."""


@dataclass(frozen=True)
class ForRepair:
    """The check plans a repair, so it also runs the trials that show an edit to be the only fix."""


@dataclass(frozen=True)
class SourceScores:
    """A ``folder`` in which the predictions of ``--against``'s source wait for the next target."""

    folder: str


@dataclass(frozen=True)
class PublishedAs:
    """The repo that the folder is about to become, by whose ``name`` it is judged."""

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
class Reproducing:
    """The check is to bring back an error, of which the user pasted this ``text``."""

    text: str
