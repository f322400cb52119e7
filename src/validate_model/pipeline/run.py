"""Run a check: open the target, collect the evidence, and turn the evidence into a result."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from validate_model.analysis.blame.revisions import Revision
from validate_model.analysis.commands.training_data import TrainingData, summaries
from validate_model.analysis.memory.fitting import FitTable
from validate_model.analysis.repo.adapter_layouts import AdapterBase
from validate_model.analysis.repo.stored_weights import OnDisk
from validate_model.analysis.uses import MendedUse, TriedUse
from validate_model.loaders.opening import open_target
from validate_model.loaders.targets import HubRepo, Target
from validate_model.pipeline.scans import Scans
from validate_model.pipeline.session import Session
from validate_model.pipeline.story import stages_for
from validate_model.rules.commands import with_blame_for_command, with_severity_for_command
from validate_model.rules.judging import judge
from validate_model.runtimes.client import Worker
from validate_model.runtimes.pool import likely_environment
from validate_model.runtimes.process import OURS, REFERENCE
from validate_model.runtimes.registry import Runtime, Selection
from validate_model.schema.errors import CannotCheck
from validate_model.schema.evidence import Evidence
from validate_model.schema.json_edit import key_lines
from validate_model.schema.json_text import read_object
from validate_model.schema.options import Access, Options, Progress
from validate_model.schema.problems import KeyPath
from validate_model.schema.progress import STAGE_WORDS, with_model_name
from validate_model.schema.request import (
    Offline,
    Request,
)
from validate_model.schema.results import (
    Finding,
    FitRow,
    Measurements,
    Result,
    RuntimeVerdict,
    Stage,
    Use,
    verdict_of,
)
from validate_model.schema.secrets import redact, safe_to_report
from validate_model.schema.snapshot import (
    ADAPTER_CONFIG,
    CONFIG,
    GENERATION_CONFIG,
    MLX_ADAPTER,
    PEFT_ADAPTER,
    TOKENIZER_CONFIG,
    Snapshot,
)

_SEVERITIES = ("error", "warning", "info")
_SETTINGS_FILES = (CONFIG, GENERATION_CONFIG, TOKENIZER_CONFIG, ADAPTER_CONFIG)


@contextmanager
def new_session(request: Request, progress: Progress) -> Iterator[Session]:
    """Open a session. Its workers and temporary folders are released when the block ends."""
    access = Access(request.options.trust_remote_code, request.options.timeout)
    with ExitStack() as cleanup:
        scans = cleanup.enter_context(Scans(progress))
        yield Session(stages_for, access, progress, cleanup, scans, bool(request.get(Offline)))


def run_check(
    target: str | Target, request: Request, progress: Progress, pinned: HubRepo | None = None
) -> Result:
    """Open a target, take it through the stages, and judge the evidence."""
    name = target if isinstance(target, str) else target.snapshot.name
    options = request.options
    with new_session(request, progress := with_model_name(progress, name)) as session:
        # The workers' imports overlap with the reading of the target.
        session.process(OURS if options.runtimes else likely_environment(name))
        if options.reference and find_spec("torch"):
            session.process(REFERENCE)
        if isinstance(target, str):
            target = open_target(target, request, progress, pinned)
        evidence = session.examine(target, request)
        if _needs_experiments(evidence):
            from validate_model.pipeline.blame.attribution import attribute

            evidence = evidence.plus(*attribute(session, request, evidence))
        result = result_of(evidence)
        notable = [finding for finding in result.findings if finding.severity != "info"]
        _raise_if_cache_is_damaged(evidence, notable)
        if notable:
            _raise_if_environment_is_damaged(session)
        return result


def _needs_experiments(evidence: Evidence) -> bool:
    """Whether a crash has no known cause yet, or a runtime runs outside our own environment."""
    is_foreign = any(r.environment.kind != "ours" for r in evidence[Selection].runtimes)
    return is_foreign or any(f.effect == "crash" and not f.blame for f, _ in judge(evidence))


def _raise_if_cache_is_damaged(evidence: Evidence, notable: list[Finding]) -> None:
    """If the weights look faulty, hash the files in the Hub cache, and raise if one is corrupt."""
    target, on_disk = evidence[Target], evidence.of_any_runtime(OnDisk)
    folder = on_disk[0].folder if on_disk else target.snapshot.folder
    if not (isinstance(target.location, HubRepo) and folder and target.depth == "weights"):
        return
    from validate_model.loaders.hub_cache import damaged_copy, is_damaged

    files = (None, *target.snapshot.headers)
    suspected = any(finding.file in files for finding in notable)
    suspected |= any(s.missed and not s.blocked for s in evidence.of_any_runtime(Stage))
    if suspected and any(is_damaged(folder / name) for name in target.snapshot.headers):
        raise damaged_copy(target.location)


def _raise_if_environment_is_damaged(session: Session) -> None:
    """Raise if a runtime's environment is missing a file, since healthy models then fail in it."""
    for process in session.running_workers():
        if lost := Worker(process, session.progress).lost_file():
            python, built = Path(process.environment.python), process.environment.kind == "built"
            cure = (
                f"delete {python.parents[1]}, which is then built again"
                if built
                else "reinstall it"
            )
            raise CannotCheck(f"the runtime's environment has lost {lost}; {cure}", "damaged")


def result_of(evidence: Evidence) -> Result:
    """Judge the evidence, and build the result that is reported."""
    target, options = evidence[Target], evidence[Options]
    revised = dict(evidence.of_any_runtime(Revision))
    judged = (revised.get(finding, finding) for finding, _ in judge(evidence))
    judged = (with_blame_for_command(finding, evidence) for finding in judged)
    kept = dict.fromkeys(with_severity_for_command(finding, evidence) for finding in judged)
    located = _with_line_numbers(_with_adapter_folder(kept, options), target.snapshot)
    findings = sorted(located, key=lambda f: _SEVERITIES.index(f.severity))
    stages = _stages(evidence)
    measured: dict[str, Any] = {"mac": options.mac} if options.mac else {}
    # The first runtime's measurements win, with two exceptions: the loss on a passage replaces the
    # loss on one sentence, and the bits per weight of a command's output replace its source's.
    found = evidence.of_any_runtime(Measurements)
    for figures in sorted(found, key=lambda m: m.tokens is None and m.output_bytes is None):
        measured = {name: getattr(figures, name) for name in figures.model_fields_set} | measured
    return Result(
        target=safe_to_report(target.snapshot.name),
        revision=target.snapshot.revision,
        verdict=verdict_of(findings, stages, strict=options.strict),
        depth=target.depth,
        source=options.against and safe_to_report(options.against),
        runtimes=tuple(
            _runtime_verdict(r, findings, stages, options) for r in evidence[Selection].runtimes
        ),
        stages=tuple(stages),
        findings=tuple(findings),
        measurements=Measurements(**measured),
        uses=tuple(_uses(evidence)),
        fit=_fit_rows(evidence),
        data=tuple(
            one for data in evidence.of_any_runtime(TrainingData) for one in summaries(data)
        ),
    )


def _fit_rows(evidence: Evidence) -> tuple[FitRow, ...]:
    """Return the ``--fit`` rows of the first runtime that has any.

    The runtime's latest table is used, since that one includes the speeds.
    """
    tables = (evidence.about(r.label).get(FitTable) for r in evidence[Selection].runtimes)
    first = next((table for table in (*tables, *evidence.of_any_runtime(FitTable)) if table), None)
    return first.rows if first else ()


def _uses(evidence: Evidence) -> Iterator[Use]:
    for runtime, fact in evidence.entries:
        if isinstance(fact, AdapterBase):
            yield from _uses(fact.evidence)
        elif isinstance(fact, TriedUse):
            status, reason, workaround = fact.outcome[:3]
            mended = (m for m in evidence.about(runtime).all(MendedUse) if m.name == fact.name)
            workaround = next((one.advice for one in mended), workaround)
            reason = f"{str(reason).rstrip('.')}. {workaround}" if workaround else reason
            reason = reason and safe_to_report(reason)
            yield Use(name=fact.name, runtime=str(runtime), status=status, reason=reason)


def _stages(evidence: Evidence) -> list[Stage]:
    names = list(STAGE_WORDS)
    stages = dict.fromkeys(
        stage.model_copy(update={"reason": stage.reason and redact(stage.reason)})
        for stage in evidence.of_any_runtime(Stage)
    )
    return sorted(stages, key=lambda stage: names.index(stage.name))


def _with_adapter_folder(findings: Iterable[Finding], options: Options) -> Iterator[Finding]:
    """Set ``folder`` on the findings that are about the files of ``--adapter``."""
    for finding in findings:
        is_adapters = options.adapter and finding.file in (
            ADAPTER_CONFIG,
            MLX_ADAPTER,
            PEFT_ADAPTER,
        )
        folder = safe_to_report(str(options.adapter)) if is_adapters else finding.folder
        yield finding.model_copy(update={"folder": folder})


def _with_line_numbers(findings: Iterable[Finding], snapshot: Snapshot) -> Iterator[Finding]:
    @functools.cache
    def lines_of(file: str) -> Callable[[KeyPath], int | None]:
        document = read_object(snapshot.contents.get(file, b""))
        return key_lines(document.text if document.value else "{}")

    for finding in findings:
        if finding.line or not finding.subject or finding.file not in _SETTINGS_FILES:
            yield finding
            continue
        first, _, rest = finding.subject.partition(".")
        # In a quantization block, a layer's dotted path is a single key.
        path = (first, rest) if first == "quantization" else tuple(finding.subject.split("."))
        yield finding.model_copy(update={"line": lines_of(finding.file)(path)})


def _runtime_verdict(
    runtime: Runtime, findings: list[Finding], stages: list[Stage], options: Options
) -> RuntimeVerdict:
    own = [f for f in findings if f.runtime in (None, runtime.label) and f.severity != "info"]
    stages = [stage for stage in stages if stage.runtime in (None, runtime.label)]
    verdict = verdict_of(own, stages, strict=options.strict)
    missed = sorted((stage for stage in stages if stage.missed), key=lambda stage: stage.blocked)
    reasons = [s.reason for s in missed] if verdict == "incomplete" else [f.message for f in own]
    notes = [stage.reason for stage in stages if stage.status == "ran"]
    return RuntimeVerdict(
        name=runtime.name,
        version=runtime.version,
        mlx=runtime.mlx,
        basis=runtime.profile.basis,
        verdict=verdict,
        reason=next(filter(None, [*reasons, *notes]), None),
    )
