"""Guesses at why a model does not load, and those that a trial bore out."""

from dataclasses import dataclass, field
from typing import Any, Literal

from validate_model.schema.problems import KeyPath, value_at
from validate_model.schema.recipes import Recipe
from validate_model.worker.protocol import Job, LazyLoad, Mismatch

CandidateKind = Literal[
    "size",
    "flag",
    "missing-key",
    "retyped",
    "refused",
    "renamed",
    "transposed",
    "rearranged",
    "quantization",
]


@dataclass(frozen=True)
class Candidate:
    """An edit to try. A ``directed`` one answers the error itself, so any progress confirms it."""

    kind: CandidateKind
    changes: dict[KeyPath, Any] = field(default_factory=dict)
    rename: tuple[str, str] = ("", "")
    recipes: dict[str, Recipe] = field(default_factory=dict)
    directed: bool = False
    # A name before and after the edit, where the prefixes in `rename` do not say it all.
    names: tuple[str, ...] = ()
    # Keys whose value is a placeholder, since the config says nothing of them.
    guessed: tuple[KeyPath, ...] = ()


@dataclass(frozen=True)
class Cause:
    """A candidate, with the config that it was tried on and the attempts on either side."""

    candidate: Candidate
    config: dict[str, Any]
    before: LazyLoad
    after: LazyLoad
    # The edit writes out what the config means, so `--fix` may make it.
    certain: bool = False
    # Another edit that the tensors fit as well.
    rival: Candidate | None = None

    @property
    def cured(self) -> list[Mismatch]:
        left = set(self.after.mismatches)
        return [mismatch for mismatch in self.before.mismatches if mismatch not in left]

    @property
    def misfit(self) -> frozenset[str]:
        """The kinds of mismatch that this cause would give in any runtime."""
        stated = any(value_at(self.config, path) is not None for path in self.candidate.changes)
        kind = self.candidate.kind
        if self.candidate.recipes or (kind in ("size", "flag") and stated):
            return frozenset(mismatch.kind for mismatch in self.cured) or frozenset({"missing"})
        return frozenset()


@dataclass(frozen=True)
class Diagnosis:
    """The causes that were found for a failed load.

    ``job`` has every cause fixed; ``attempt`` is what it then does.
    """

    causes: tuple[Cause, ...]
    job: Job
    attempt: LazyLoad


@dataclass(frozen=True)
class LoadResult:
    """What one executed runtime made of the target.

    ``job`` has every cause fixed, so that later stages see past it; ``stated`` has none.
    """

    stated: Job
    job: Job
    attempt: LazyLoad
    # The model loads as it is stated, on its weights.
    works: bool = False
    # A refused value was taken out to get further, so `job` no longer means what the repo does.
    altered: bool = False

    @property
    def unsupported(self) -> bool:
        failure = self.attempt.failure
        return failure is not None and failure.phase in ("unsupported", "dependency")


@dataclass(frozen=True)
class PreparedJob:
    """The job that loads the repo as it is stated, from a temporary folder."""

    job: Job
