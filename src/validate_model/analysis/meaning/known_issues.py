"""Match a repo against the published bugs of the runtime's version."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from validate_model.runtimes.profile import Issue
from validate_model.runtimes.registry import Runtime
from validate_model.schema.config_reading import ParsedConfig
from validate_model.schema.problems import value_at
from validate_model.worker.protocol import Tensor


@dataclass(frozen=True)
class MatchedIssue:
    """A published bug of the runtime whose conditions this repo meets.

    ``file`` and ``tensor`` name the file and the tensor that match, if the issue asks for one.
    """

    issue: Issue
    file: str = ""
    tensor: str = ""


def matching_issues(
    runtime: Runtime,
    config: ParsedConfig,
    architecture: str,
    method: str | None,
    files: list[str],
    tensors: dict[str, Tensor],
) -> Iterator[MatchedIssue]:
    """Yield the runtime's published faults whose conditions this repo meets."""
    for issue in runtime.profile.issues:
        in_force = issue.reported and issue.holds_for(str(runtime.version))
        if not (in_force and _meets_conditions(issue, config, architecture, method)):
            continue
        described = (f"{n} {t.dtype} {'x'.join(map(str, t.shape))}" for n, t in tensors.items())
        file, tensor = (
            _first_full_match(issue.file, files),
            _first_full_match(issue.tensor, described),
        )
        if file is not None and tensor is not None:
            yield MatchedIssue(issue, file, tensor.partition(" ")[0])


def _first_full_match(pattern: str | None, texts: Iterable[str]) -> str | None:
    """Find the first text that matches: empty if there is no pattern, None if none matches."""
    return "" if pattern is None else next(filter(re.compile(pattern).fullmatch, texts), None)


def _meets_conditions(
    issue: Issue, config: ParsedConfig, architecture: str, method: str | None
) -> bool:
    return (
        (not issue.architectures or architecture in issue.architectures)
        and architecture not in issue.except_architectures
        and all(
            re.fullmatch(pattern, json.dumps(value_at(config.raw, tuple(path.split(".")))))
            for path, pattern in issue.where.items()
        )
        and issue.quant_method in (None, method)
        and (
            not issue.dialects or any(problem.kind in issue.dialects for problem in config.problems)
        )
    )
