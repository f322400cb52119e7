"""The ``@stage`` decorator, which declares a function to be a stage of a check."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar

from validate_model.schema.errors import CannotCheck, MissCode
from validate_model.schema.evidence import Evidence
from validate_model.schema.options import Depth
from validate_model.schema.results import Stage
from validate_model.schema.secrets import safe_to_report

# A stage function takes the session and the evidence so far, and yields new facts.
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
    """Decorator that declares a function to be a stage, shown in reports as ``name``.

    If ``applies`` is false, the stage is left out silently. If it applies but ``needs`` is false,
    the stage is reported as missed. ``yields`` lists the fact types that it may yield; tests check
    the stages and the rules against that list.
    """

    name: str
    scope: Scope = "runtime"
    depth: Depth = "config"
    applies: Condition = _always
    needs: Condition = _always
    yields: tuple[type, ...] = ()
    # False for a helper stage, which gets no automatic entry in the report.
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
    """Make the report entry for a skipped stage. ``missed`` means that the user asked for it."""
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
