"""Published faults of a runtime, by version range."""

from collections.abc import Iterator

from packaging.version import Version

from validate_model.rules.catalog import RULES
from validate_model.runtimes.profile import Issue
from validate_model.runtimes.registry import Runtime
from validate_model.schema.config_reading import Reading
from validate_model.schema.results import Finding
from validate_model.schema.snapshot import CONFIG


def issue_findings(
    runtime: Runtime, reading: Reading, architecture: str, method: str | None
) -> Iterator[Finding]:
    for issue in runtime.profile.issues:
        if (
            issue.reported
            and _in_range(issue, Version(str(runtime.version)))
            and _meets(issue, reading, architecture, method)
        ):
            error = issue.messages[0].replace(".*", " ... ")
            yield RULES[issue.rule](
                f'{runtime.name} {runtime.version}, "{error}": {issue.cause} ({issue.source})',
                issue.fix,
                file=CONFIG
                if issue.architectures or issue.list_in or issue.quant_method or issue.dialects
                else None,
                subject=issue.subject,
                severity=issue.severity,
                effect=issue.effect,
            )


def _in_range(issue: Issue, version: Version) -> bool:
    return Version(issue.since or "0") <= version and not (
        issue.before and version >= Version(issue.before)
    )


def _meets(issue: Issue, reading: Reading, architecture: str, method: str | None) -> bool:
    block = (reading.raw or {}).get(issue.list_in or "")
    has_list = isinstance(block, dict) and any(isinstance(value, list) for value in block.values())
    return (
        (not issue.architectures or architecture in issue.architectures)
        and architecture not in issue.except_architectures
        and (issue.list_in is None or has_list)
        and issue.quant_method in (None, method)
        and (
            not issue.dialects
            or any(problem.kind in issue.dialects for problem in reading.problems)
        )
    )
