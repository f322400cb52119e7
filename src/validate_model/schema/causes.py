"""Guesses at why a model does not load, and those that a trial bore out."""

from dataclasses import dataclass, field
from typing import Any, Literal

from validate_model.schema.evidence import Attempt, Job
from validate_model.schema.header import Tensor
from validate_model.schema.problems import KeyPath

CandidateKind = Literal[
    "size", "flag", "missing-key", "retyped", "refused", "renamed", "transposed", "quantization"
]


@dataclass(frozen=True)
class Candidate:
    """An edit to try. A ``directed`` one answers the error itself, so any progress confirms it."""

    kind: CandidateKind
    changes: dict[KeyPath, Any] = field(default_factory=dict)
    rename: tuple[str, str] = ("", "")
    tensors: dict[str, Tensor] | None = None
    directed: bool = False
    # The stored tensors that were transposed, or a name before and after a level was added.
    names: tuple[str, ...] = ()
    # Keys whose value is a placeholder, since the config says nothing of them.
    guessed: tuple[KeyPath, ...] = ()


@dataclass(frozen=True)
class Cause:
    """A candidate, with the config that it was tried on and the attempts on either side."""

    candidate: Candidate
    config: dict[str, Any]
    before: Attempt
    after: Attempt


@dataclass(frozen=True)
class Diagnosis:
    """``job`` has every cause mended; ``attempt`` is what it then does."""

    causes: tuple[Cause, ...]
    job: Job
    attempt: Attempt
