"""A rule: its name, its text, and the checks that find it, each with any repair."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar

from validate_model.schema.edits import Edit
from validate_model.schema.results import Blame, Effect, Severity
from validate_model.worker.protocol import Failure

Test = TypeVar("Test", bound=Callable[..., Iterable["Claim"]])
# Among the names that a check supersedes: whatever says that tensors do not fit the config.
MISFITS = "misfits"


@dataclass(frozen=True)
class Claim:
    """A finding before it is known whether another supersedes it.

    What a check says. Where it gives no fix, severity or effect, the rule's own stand.
    """

    message: str
    fix: str | None = None
    file: str | None = None
    subject: str | None = None
    line: int | None = None
    severity: Severity | None = None
    effect: Effect | None = None
    edits: tuple[Edit, ...] = ()
    # The folder that `file` counts from, where that is not the target.
    folder: str | None = None
    # A claim is about the runtime whose evidence it rests on, unless one of these says otherwise.
    general: bool = False
    runtime: str | None = None
    # For a predicted runtime that opens the same files: whether it holds there too, and the kinds
    # of mismatch behind it, which each runtime takes in its own way.
    shared: bool | None = None
    misfit: frozenset[str] = frozenset()
    # It has a cause of its own, so nothing supersedes it.
    independent: bool = False
    # What the runtime raised, where the claim is about an exception.
    failure: Failure | None = None
    # What has to change, where that is not what the rule says.
    blame: Blame | None = None
    works_in: str | None = None
    # It only says that something stops, so any other claim of a crash stands in its place.
    is_symptom: bool = False


@dataclass(frozen=True)
class Rule:
    """One kind of fault, with its usual severity, effect and fix.

    ``shared`` findings hold for any runtime; ``in_chat`` ones for any that renders a chat.
    """

    name: str
    severity: Severity
    effect: Effect
    summary: str
    fix: str
    shared: bool = False
    in_chat: bool = False
    # A symptom, which any error found before it explains.
    vague: bool = False
    # The options with which it is repaired, where its cure is certain.
    repaired_by: Literal["--fix", "--fix --into DIR"] | None = None
    # What has to change. With None, the rule alone does not say, and experiments look for it.
    blame: Blame | None = "repo"

    @property
    def advice(self) -> str:
        """The fix, for someone who has no finding yet."""
        if self.repaired_by is None or "`--fix" in self.fix:
            return self.fix
        return f"{self.fix} Where a cure is certain, `{self.repaired_by}` applies it."

    def __post_init__(self) -> None:
        RULES[self.name] = self

    def check(self, test: Test) -> Test:
        """Register a function that finds this fault; it runs on each fact of its first type.

        Its other parameters are looked up in the evidence by their types. If one is absent, and
        not optional, it does not run.
        """
        return self.superseding()(test)

    def superseding(self, *rules: str) -> Callable[[Test], Test]:
        """Register a check whose claims hide those of ``rules``, as mere consequences."""

        def register(test: Test) -> Test:
            fact, *others = (p.annotation for p in inspect.signature(test).parameters.values())
            CHECKS[fact].append(Check(self, test, tuple(others), rules))
            return test

        return register


class Check(NamedTuple):
    """A registered check: its rule, its function, the facts it needs, and what it hides."""

    rule: Rule
    test: Callable[..., Iterable[Claim]]
    needs: tuple[Any, ...]
    supersedes: tuple[str, ...]


RULES: dict[str, Rule] = {}
CHECKS: defaultdict[type, list[Check]] = defaultdict(list)


def with_fix_hint(fix: str, *, certain: bool) -> str:
    """Add to a fix that ``--fix`` applies it, if the edit is ``certain``."""
    return fix.removesuffix(".") + "; `--fix` does so." if certain else fix


def with_copy_hint(fix: str) -> str:
    """Add to a fix that ``--fix --into DIR`` applies it."""
    return fix.removesuffix(".") + "; `--fix --into DIR` does so."
