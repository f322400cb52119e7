"""The exceptions that this package raises."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

from validate_model.schema.secrets import redact

if TYPE_CHECKING:
    from validate_model.schema.problems import Problem
    from validate_model.schema.results import Result


def install_advice(extra: str | None) -> str:
    """Say how to install one of our extras, or with None, how to fix our own install."""
    if extra is None:
        return "reinstall validate-model"
    return (
        f"install validate-model[{extra}], as with `uv tool install --force '.[{extra}]'` in its "
        "clone"
    )


class UsageError(ValueError):
    """An option or argument makes no sense."""

    def __init__(self, message: str = "") -> None:
        super().__init__(redact(message))  # the message may quote user input


# Stable, machine-readable codes for why a step was missed. docs/json.md explains each.
MissCode = Literal[
    "not-found",
    "not-reproduced", "gated", "unauthorized", "offline", "rate-limited", "hub-error", "damaged",
    "extra-missing", "unsupported-release", "repo-code", "timeout", "machine", "depth", "blocked",
    "not-known", "our-bug", "other",
]  # fmt: skip


class CannotCheck(Exception):
    """The check cannot go on, for a reason other than the model. The message says what to do."""

    _code: MissCode | None = None

    def __init__(self, message: str, code: MissCode | None = None) -> None:
        super().__init__(message)
        self._code = code or self._code

    @property
    def code(self) -> MissCode:
        """This exception's code, or else that of the ``CannotCheck`` that it was raised from."""
        restated = self.__context__
        return self._code or (restated.code if isinstance(restated, CannotCheck) else "other")


class UnrunCode(CannotCheck):
    """The runtime would run a repo's code without asking. ``place`` names the file."""

    _code = "repo-code"

    def __init__(self, place: str) -> None:
        super().__init__(f"the runtime loads {place}, which runs only with --trust-remote-code")
        self.place = place


class Cancelled(BaseException):
    """Wraps an ``error`` raised by the caller's ``progress`` callback.

    It derives from ``BaseException``, so that the check's own handlers do not catch it.
    """

    def __init__(self, error: BaseException) -> None:
        self.error = error


class PublishError(Exception):
    """The model passed, but the upload failed or the new commit differs from what was sent.

    ``result`` is that of the last check: of the new commit if there was one, else of the folder.
    """

    def __init__(self, message: str, result: Result) -> None:
        super().__init__(redact(message), result)
        self.result = result

    def __str__(self) -> str:
        return str(self.args[0])


class ConfigError(ValueError):
    """A config could not be parsed. ``problems`` holds every reason, each with its place."""

    def __init__(self, problems: Sequence[Problem]) -> None:
        super().__init__(tuple(problems))
        self.problems = tuple(problems)

    def __str__(self) -> str:
        return "; ".join(problem.message for problem in self.problems)


class ValidationFailed(Exception):
    """A model failed, or could not be checked. ``result`` has the details."""

    def __init__(self, result: Result) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        lines = [f"{self.result.target}: {self.result.verdict}"]
        for finding in self.result.findings:
            if finding.severity != "info":
                lines.append(f"  {finding.severity} {finding.rule}: {finding.message}")
                lines.append(f"    fix: {finding.fix}")
        lines += [f"  could not check: {reason}" for reason in self.result.obstacles]
        return "\n".join(lines)
