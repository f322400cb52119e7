"""Published faults of a runtime, by version range."""

import json
import re
from collections.abc import Iterable, Iterator

from validate_model.rules.catalog import RULES
from validate_model.runtimes.profile import Issue
from validate_model.runtimes.registry import Runtime
from validate_model.schema.config_reading import Reading
from validate_model.schema.header import Tensor
from validate_model.schema.problems import value_at
from validate_model.schema.results import Finding
from validate_model.schema.snapshot import CONFIG


def issue_findings(
    runtime: Runtime,
    reading: Reading,
    architecture: str,
    method: str | None,
    files: list[str],
    tensors: dict[str, Tensor],
) -> Iterator[Finding]:
    for issue in runtime.profile.issues:
        in_force = issue.reported and issue.holds_for(str(runtime.version))
        if not (in_force and _meets(issue, reading, architecture, method)):
            continue
        described = (f"{n} {t.dtype} {'x'.join(map(str, t.shape))}" for n, t in tensors.items())
        file, tensor = _first(issue.file, files), _first(issue.tensor, described)
        if file is None or tensor is None:
            continue
        error = f', "{issue.messages[0].replace(".*", " ... ")}"' if issue.messages else ""
        of_config = issue.architectures or issue.where or issue.quant_method or issue.dialects
        yield RULES[issue.rule](
            f"{runtime.name} {runtime.version}{error}: {issue.cause} ({issue.source})",
            issue.fix,
            file=file or (CONFIG if of_config else None),
            subject=issue.subject or file or tensor.partition(" ")[0] or None,
            severity=issue.severity,
            effect=issue.effect,
        )


def _first(pattern: str | None, texts: Iterable[str]) -> str | None:
    """Empty where there is no such condition; None where it is not met."""
    return "" if pattern is None else next(filter(re.compile(pattern).fullmatch, texts), None)


def _meets(issue: Issue, reading: Reading, architecture: str, method: str | None) -> bool:
    return (
        (not issue.architectures or architecture in issue.architectures)
        and architecture not in issue.except_architectures
        and all(
            re.fullmatch(pattern, json.dumps(value_at(reading.raw, tuple(path.split(".")))))
            for path, pattern in issue.where.items()
        )
        and issue.quant_method in (None, method)
        and (
            not issue.dialects
            or any(problem.kind in issue.dialects for problem in reading.problems)
        )
    )
