"""Define rules, the checks that are registered for them, and the claims that checks yield."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar

from validate_model.schema.edits import Edit
from validate_model.schema.results import Blame, Effect, Severity
from validate_model.worker.protocol import Failure

Test = TypeVar("Test", bound=Callable[..., Iterable["Claim"]])
# A pseudo rule name for `superseding`, matching every claim that tensors do not fit the config.
MISFITS = "misfits"


@dataclass(frozen=True)
class Claim:
    """What a check reports: a finding that another claim may still supersede.

    If ``fix``, ``severity`` or ``effect`` is None, the rule's default applies.
    """

    message: str
    fix: str | None = None
    file: str | None = None
    subject: str | None = None
    line: int | None = None
    severity: Severity | None = None
    effect: Effect | None = None
    edits: tuple[Edit, ...] = ()
    # The folder that `file` is relative to, if that is not the checked repo.
    folder: str | None = None
    # By default a claim is about the runtime whose evidence it uses. `general` makes it about the
    # repo whatever the runtime, and `runtime` names another runtime.
    general: bool = False
    runtime: str | None = None
    # For a predicted runtime that opens the same files: `shared` says whether the claim holds there
    # too, and `misfit` lists the kinds of tensor mismatch, which each runtime handles differently.
    shared: bool | None = None
    misfit: frozenset[str] = frozenset()
    # True if the claim has its own cause, so that no other claim supersedes it.
    independent: bool = False
    # The exception that the runtime raised, if the claim is about one.
    failure: Failure | None = None
    # What is at fault, if that differs from the rule's `blame`.
    blame: Blame | None = None
    works_in: str | None = None
    # True if the claim only reports a crash, so that any other claim of a crash replaces it.
    is_symptom: bool = False


@dataclass(frozen=True)
class Rule:
    """One kind of fault, with its default severity, effect and fix.

    A ``shared`` rule's findings hold for any runtime, and an ``in_chat`` rule's for any runtime
    that renders the chat template.
    """

    name: str
    severity: Severity
    effect: Effect
    summary: str
    fix: str
    shared: bool = False
    in_chat: bool = False
    # True if the rule reports only a symptom, so that any error found earlier hides it.
    vague: bool = False
    # The command-line options that repair this fault, when the repair is certain.
    repaired_by: Literal["--fix", "--fix --into DIR"] | None = None
    # What is at fault. None means that it depends on the case, and experiments decide.
    blame: Blame | None = "repo"

    @property
    def advice(self) -> str:
        """The rule's general fix, for use without a specific finding, with any ``--fix`` hint."""
        if self.repaired_by is None or "`--fix" in self.fix:
            return self.fix
        return f"{self.fix} Where a cure is certain, `{self.repaired_by}` applies it."

    def __post_init__(self) -> None:
        RULES[self.name] = self

    def check(self, test: Test) -> Test:
        """Register a function as a check for this rule.

        The function runs on each fact that has its first parameter's type. Its other parameters are
        looked up in the evidence by type; if a non-optional one is absent, the check is skipped.
        """
        return self.superseding()(test)

    def superseding(self, *rules: str) -> Callable[[Test], Test]:
        """Register a check whose claims hide those of ``rules``, which are mere consequences."""

        def register(test: Test) -> Test:
            fact, *others = (p.annotation for p in inspect.signature(test).parameters.values())
            CHECKS[fact].append(Check(self, test, tuple(others), rules))
            return test

        return register


class Check(NamedTuple):
    """A registered check: its rule, its function, the facts it needs, and the rules it hides."""

    rule: Rule
    test: Callable[..., Iterable[Claim]]
    needs: tuple[Any, ...]
    supersedes: tuple[str, ...]


RULES: dict[str, Rule] = {}
CHECKS: defaultdict[type, list[Check]] = defaultdict(list)


def with_fix_hint(fix: str, *, certain: bool) -> str:
    """Append "`--fix` does so" to a fix's text, if the edit is ``certain``."""
    return fix.removesuffix(".") + "; `--fix` does so." if certain else fix


def with_copy_hint(fix: str) -> str:
    """Append "`--fix --into DIR` does so" to a fix's text."""
    return fix.removesuffix(".") + "; `--fix --into DIR` does so."
