"""Say which options had nothing to act on, so that none is ignored in silence."""

from collections.abc import Iterator

from validate_model.analysis.facts import BaseModel, Footprint
from validate_model.analysis.predicted_facts import Borrowed
from validate_model.loaders.targets import Target
from validate_model.pipeline.session import Session, skip
from validate_model.rules.judging import errors_in
from validate_model.runtimes.registry import Runtime, Selection
from validate_model.schema.evidence import Evidence
from validate_model.schema.options import Options
from validate_model.schema.results import Measurements, Stage


def report_idle_options(session: Session, evidence: Evidence) -> Iterator[Stage]:
    """Yield a skipped stage for each idle option. One that asks for a check counts as missed."""
    options, target = evidence[Options], evidence[Target]
    runtimes = evidence[Selection].runtimes
    if options.base and not target.is_adapter:
        yield skip("options", "--base is for an adapter, and this is none", missed=False)
    if options.python and not any(r.environment.kind == "users" or r.obstacle for r in runtimes):
        reason = "--python is for an executed runtime whose version is not named"
        yield skip("options", reason, missed=False)
    for runtime in runtimes:
        yield from _idle_on(runtime, evidence.about(runtime.label))


def _idle_on(runtime: Runtime, run: Evidence) -> Iterator[Stage]:
    options, depth = run[Options], run[Target].depth
    stages = {stage.name for stage in run.all(Stage) if stage.runtime in (None, runtime.label)}
    stages |= {s.name for s in run.of_any_runtime(Stage) if s.runtime == runtime.label}
    if runtime.obstacle or errors_in(run):
        return  # the report says what stood in the way
    if options.text and stages.isdisjoint({"loss", "against"}) and not _has_loss(run):
        if runtime.profile.prediction:
            yield skip("loss", "--text needs a runtime that is run here", runtime.label)
        else:
            yield skip("loss", "--text needs --depth weights", runtime.label, missed=False)
    if options.max_memory and "memory" not in stages and not _was_sized(run):
        need = "--depth headers" if depth == "config" else "a model that loads here"
        yield skip("memory", f"--max-memory needs {need}", runtime.label)
    if options.reference and not runtime.is_executed and "reference" not in stages:
        reason = f"--reference does not apply to {runtime.name}, which is predicted"
        yield skip("reference", reason, runtime.label, missed=False)


def _has_loss(run: Evidence) -> bool:
    return any(measured.tokens for measured in run.all(Measurements))


def _was_sized(run: Evidence) -> bool:
    related = [base.evidence for base in run.all(BaseModel)] + [b.run for b in run.all(Borrowed)]
    return bool(run.get(Footprint)) or any(e.of_any_runtime(Footprint) for e in related)
