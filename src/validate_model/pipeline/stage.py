"""Declare a stage of a check, beside the function that does its work."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar

from validate_model.schema.errors import CannotCheck, MissCode
from validate_model.schema.evidence import Evidence
from validate_model.schema.options import Depth
from validate_model.schema.results import Stage
from validate_model.schema.secrets import safe_to_report

# It takes the session and the evidence so far, and yields further facts.
StageFunction = Callable[[Any, Evidence], Iterator[object]]
Condition = Callable[[Evidence], object]
# A stage runs once for the target, or once for each runtime. One for `files` runs for each
# runtime too, but is reported once.
Scope = Literal["target", "files", "runtime"]
F = TypeVar("F", bound=StageFunction)


class Note(NamedTuple):
    """A remark on a stage that ran."""

    text: str


def _always(_: Evidence) -> bool:
    return True


@dataclass(frozen=True)
class stage:
    """Declare a function to be a stage, which reports call ``name``.

    Where it ``applies`` but lacks what it ``needs``, it is reported as missed. ``yields`` are the
    kinds of fact that it may yield; tests hold stages and rules to that.
    """

    name: str
    scope: Scope = "runtime"
    depth: Depth = "config"
    applies: Condition = _always
    needs: Condition = _always
    yields: tuple[type, ...] = ()
    # False for one that only adds to the others, and has no entry of its own in the report.
    reported: bool = True
    when_blocked: str = "blocked by an error in the model"

    def __call__(self, function: F) -> F:
        DECLARATIONS[function] = self
        return function


DECLARATIONS: dict[StageFunction, stage] = {}


def skip(
    name: str,
    reason: str | CannotCheck,
    runtime: str | None = None,
    *,
    missed: bool = True,
    blocked: bool = False,
    code: MissCode | None = None,
) -> Stage:
    """Make the report's entry for a step that did not run. It is ``missed`` if it was asked for."""
    if isinstance(reason, CannotCheck):
        code = code or reason.code
    return Stage(
        name=name,
        status="skipped",
        reason=safe_to_report(str(reason)),
        runtime=runtime,
        missed=missed,
        blocked=missed and blocked,
        code=(code or ("blocked" if blocked else "other")) if missed else None,
    )
