"""Report the options that had no effect, so that none is silently ignored."""

from collections.abc import Iterator

from validate_model.analysis.memory.footprint import ONLY_WEIGHTS_AND_CACHE, Footprint
from validate_model.analysis.prediction.predicted_files import ReusedRun
from validate_model.analysis.repo.adapter_layouts import AdapterBase
from validate_model.loaders.targets import Target
from validate_model.pipeline.session import Session
from validate_model.pipeline.stage import skip, stage
from validate_model.rules.judging import errors_in
from validate_model.runtimes.registry import Runtime, Selection
from validate_model.schema.evidence import Evidence
from validate_model.schema.options import DECLARED, Options, Scope, flag_of
from validate_model.schema.results import Measurements, Stage


@stage("options", scope="target", reported=False)
def report_idle_options(session: Session, evidence: Evidence) -> Iterator[Stage]:
    """Yield a skipped stage for each option that was given outside its declared scope."""
    options = evidence[Options]
    for name, declared in DECLARED.items():
        if not getattr(options, name):
            continue
        yield from _idle_on_target(flag_of(name), declared.applies_to, evidence)
        for runtime in evidence[Selection].runtimes:
            run = evidence.about(runtime.label)
            # After an obstacle or an error, the report already explains why the option did nothing.
            if declared.applies_to != "anything" and not (runtime.obstacle or errors_in(run)):
                yield from _idle_on_runtime(flag_of(name), declared.applies_to, runtime, run)


def _idle_on_target(flag: str, scope: Scope, evidence: Evidence) -> Iterator[Stage]:
    if scope == "adapters" and not evidence[Target].is_adapter:
        yield skip("options", f"{flag} is for an adapter, and this is none", missed=False)
    takers = (r.environment.kind == "users" or r.obstacle for r in evidence[Selection].runtimes)
    if scope == "unpinned runtimes" and not any(takers):
        reason = f"{flag} is for a runtime that is run here, and whose version is not named"
        yield skip("options", reason, missed=False)


def _idle_on_runtime(flag: str, scope: Scope, runtime: Runtime, run: Evidence) -> Iterator[Stage]:
    """Yield a skipped stage that says why an option had no or partial effect on one runtime.

    The stage counts as missed if the option asks for a check that was not made.
    """
    label = runtime.label
    stages = {stage.name for stage in run.of_any_runtime(Stage) if stage.runtime in (None, label)}
    if (
        scope == "real weights"
        and not _was_scored(run)
        and not _is_reported_missed(run, "loss", "against")
    ):
        is_run = runtime.profile.prediction is None
        need = run[Target].way_to("weights") if is_run else "needs a runtime that is run here"
        yield skip("loss", f"{flag} {need}", label, code="depth" if is_run else "other")
    if scope == "built models" and "memory" not in stages:
        has_no_tensors = run[Target].depth == "config"
        need = run[Target].way_to("headers") if has_no_tensors else "needs a model that loads here"
        reason = f"{flag} {need}"
        if _was_sized(run):
            reason = f"{runtime.name} is not run here, so {ONLY_WEIGHTS_AND_CACHE}"
        yield skip("memory", reason, label, missed=run[Options].asks_if_it_fits)
    if scope == "executed runtimes" and not runtime.is_executed and flag[2:] not in stages:
        reason = f"{flag} does not apply to {runtime.name}, which is predicted"
        yield skip("reference" if flag == "--reference" else "options", reason, label, missed=False)


def _was_scored(run: Evidence) -> bool:
    return any(found.tokens or found.kl_divergence is not None for found in run.all(Measurements))


def _is_reported_missed(run: Evidence, *names: str) -> bool:
    """Whether the report says already that one of these stages was missed."""
    return any(stage.missed and stage.name in names for stage in run.all(Stage))


def _was_sized(run: Evidence) -> bool:
    related = [base.evidence for base in run.all(AdapterBase)] + [b.run for b in run.all(ReusedRun)]
    return bool(run.get(Footprint)) or any(e.of_any_runtime(Footprint) for e in related)
