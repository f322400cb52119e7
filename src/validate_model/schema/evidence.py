"""The evidence about one target: immutable facts, in the order in which the stages found them."""

from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

T = TypeVar("T")


class About(NamedTuple):
    """A fact, and the label of the runtime that it is about; None for the target itself."""

    runtime: str | None
    fact: object


@dataclass(frozen=True)
class Evidence:
    """All the facts that are known of a target.

    Facts are found by their type, among those about ``runtime`` and about the target.
    """

    entries: tuple[About, ...] = ()
    runtime: str | None = None

    def about(self, runtime: str | None) -> "Evidence":
        """Return the same evidence, with lookups scoped to one runtime."""
        return replace(self, runtime=runtime)

    def plus(self, *facts: object) -> "Evidence":
        """Return the evidence with further facts."""
        new = (fact if isinstance(fact, About) else About(self.runtime, fact) for fact in facts)
        return replace(self, entries=(*self.entries, *new))

    def all(self, kind: type[T]) -> list[T]:
        """The facts of a type that are about this runtime or about the target."""
        scopes = (None, self.runtime)
        return [fact for owner, fact in self.entries if owner in scopes and isinstance(fact, kind)]

    def of_any_runtime(self, kind: type[T]) -> list[T]:
        """The facts of a type, whichever runtime they are about."""
        return [fact for _, fact in self.entries if isinstance(fact, kind)]

    def get(self, kind: type[T]) -> T | None:
        """Return the latest fact of a type, which supersedes earlier ones, or else None."""
        return next(reversed(self.all(kind)), None)

    def __getitem__(self, kind: type[T]) -> T:
        return self.all(kind)[-1]
