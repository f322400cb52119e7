"""Candidate edits for a failed load, and the causes that a trial load confirmed."""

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
    """An edit to try on a model that fails to load.

    A ``directed`` edit is derived from the error itself, so any progress in loading confirms it.
    """

    kind: CandidateKind
    changes: dict[KeyPath, Any] = field(default_factory=dict)
    rename: tuple[str, str] = ("", "")
    recipes: dict[str, Recipe] = field(default_factory=dict)
    directed: bool = False
    # An example tensor name before and after the edit, if `rename` does not fully describe it.
    names: tuple[str, ...] = ()
    # Keys whose value is a placeholder, since the config gives no value for them.
    guessed: tuple[KeyPath, ...] = ()


@dataclass(frozen=True)
class Cause:
    """A confirmed candidate, the config it was tried on, and the loads before and after it."""

    candidate: Candidate
    config: dict[str, Any]
    before: LazyLoad
    after: LazyLoad
    # True if the edit only makes explicit what the config means, so that `--fix` may apply it.
    certain: bool = False
    # A different edit that fits the tensors equally well.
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

    ``job`` has every cause fixed, and ``attempt`` is the result of loading that job.
    """

    causes: tuple[Cause, ...]
    job: Job
    attempt: LazyLoad


@dataclass(frozen=True)
class LoadResult:
    """The result of loading the target in a runtime that can run on this machine.

    ``stated`` is the repo unchanged. ``job`` has every cause of failure fixed, so that later stages
    can continue.
    """

    stated: Job
    job: Job
    attempt: LazyLoad
    # True if the unmodified repo loads with its weights.
    works: bool = False
    # True if a value that the runtime rejects was removed to get further, so that `job` no longer
    # describes the same model as the repo.
    altered: bool = False

    @property
    def unsupported(self) -> bool:
        failure = self.attempt.failure
        return failure is not None and failure.phase in ("unsupported", "dependency")


@dataclass(frozen=True)
class PreparedJob:
    """The job that loads the unmodified repo from a temporary folder."""

    job: Job
