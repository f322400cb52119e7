"""``--oldest``: find the oldest release of the runtime on which the repo works."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace

from packaging.version import Version

from validate_model.loaders.targets import Target
from validate_model.pipeline.preparing import prepare_runtime
from validate_model.pipeline.session import Session
from validate_model.pipeline.stage import Note, stage
from validate_model.rules.judging import judge
from validate_model.runtimes import environments
from validate_model.runtimes.environments import UnsupportedRelease
from validate_model.runtimes.registry import Runtime, Selection
from validate_model.schema.errors import CannotCheck
from validate_model.schema.evidence import Evidence
from validate_model.schema.options import Judging, Options, Serving
from validate_model.schema.request import (
    Request,
)
from validate_model.schema.results import Finding, Measurements, Stage
from validate_model.schema.workload import Workload


@stage("oldest", scope="target")
def search(session: Session, evidence: Evidence) -> Iterator[object]:
    """Check the repo on successively older releases, and report the oldest on which it works."""
    runtimes = (runtime for runtime in evidence[Selection].runtimes if runtime.is_executed)
    if (runtime := next(runtimes, None)) is None:
        raise CannotCheck("--oldest needs a runtime that is run here, such as mlx-lm")
    if not runtime.task.is_checked:
        raise runtime.obstacle or CannotCheck(f"{runtime.task.noun} is not checked")
    name = runtime.name
    versions = list(environments.releases_since(name, runtime.execution.oldest))
    faults = functools.cache(functools.partial(_faults, session, evidence, runtime))

    def blocking_finding(version: str) -> Finding | None:
        """Return why a release fails: an error, or a warning that the newest release lacks."""
        usual = {(f.rule, f.subject) for f in faults(versions[0]) if f.severity == "warning"}
        return next(
            (
                f
                for f in faults(version)
                if f.severity == "error" or (f.rule, f.subject) not in usual
            ),
            None,
        )

    works, fails = _boundary(versions, lambda version: blocking_finding(version) is None)
    yield Measurements(oldest_release=works)
    if fails and (finding := blocking_finding(fails)):
        stop = f"{fails} is stopped by {finding.rule}: {finding.message}"
    else:
        stop = "no older release is tried"
    if works is None:
        yield Note(f"it does not work on the newest {name}; {stop}")
        return
    card = (
        f'. For the model card: "Needs {name} {works} or later."'
        if evidence[Options].pre_publish
        else ""
    )
    yield Note(f"works from {name} {works} on; {stop}{card}")


def _boundary(
    versions: list[str], works_on: Callable[[str], bool]
) -> tuple[str | None, str | None]:
    """Find the oldest release that works, and the one before it, in newest-first ``versions``.

    A bug may be fixed and later return, so the last release of each minor series is tried in turn
    before bisecting.
    """
    lasts = [
        next(group) for _, group in itertools.groupby(versions, lambda v: Version(v).release[:2])
    ]
    left, good, bad = list(versions), None, None
    while left:
        series = [version for version in lasts if version in left and bad is None]
        tried = series[0] if series else left[len(left) // 2]
        try:
            if works_on(tried):
                good, left = tried, left[left.index(tried) + 1 :]
            else:
                bad, left = tried, left[: left.index(tried)]
        except UnsupportedRelease:
            if tried == versions[0]:
                raise
            left.remove(tried)
    return good, bad


def _faults(session: Session, evidence: Evidence, runtime: Runtime, version: str) -> list[Finding]:
    """Check the repo on one release, and return its errors and harmful warnings."""
    session.progress(f"trying {runtime.name} {version}")
    target, asked = evidence[Target], evidence[Options]
    options = replace(
        asked.only(Serving, Judging),
        serving=False,
        base=asked.base,
        adapter=None if asked.against else asked.adapter,
    )
    workload = replace(evidence[Workload], tries_every_use=False, context_length=None)
    with session.nested() as own:
        release = prepare_runtime(own, Runtime(runtime.profile, version, task=runtime.task))
        if release.obstacle:
            raise release.obstacle
        target = replace(target, depth="headers") if target.depth == "weights" else target
        request = Request(replace(options, depth=target.depth), (Selection((release,)), workload))
        found = own.examine(target, request)
    findings = [f for f, _ in judge(found)]
    grave = [f for f in findings if f.severity == "error"]
    missed = [stage.reason for stage in found.of_any_runtime(Stage) if stage.missed]
    if missed and not grave:
        raise CannotCheck(f"{runtime.name} {version}: {missed[0]}")
    return grave + [f for f in findings if f.severity == "warning" and f.effect != "none"]
