"""Report the peak memory of a command that trains, converts or fuses."""

from collections.abc import Callable, Iterator

from validate_model.analysis.memory.macs import MemoryLimit
from validate_model.analysis.memory.peaks import PredictedPeak
from validate_model.pipeline.session import Session
from validate_model.pipeline.stage import skip
from validate_model.pipeline.stages.memory import memory_limit, report_limit
from validate_model.schema.errors import CannotCheck
from validate_model.schema.evidence import Evidence
from validate_model.schema.options import Options, flag_of
from validate_model.schema.results import Measurements
from validate_model.schema.workload import Workload


def reported_peak(
    session: Session,
    evidence: Evidence,
    predict: Callable[[MemoryLimit | None], PredictedPeak],
    note: str,
) -> Iterator[object]:
    """Yield a command's predicted peak memory and its limit, or why there is no prediction."""
    options, limit = evidence[Options], memory_limit(session, evidence)
    for name in ("fit", "context_length", "prefill_step_size"):
        if getattr(options, name):
            reason = f"{flag_of(name)} is for a command that generates"
            yield skip("options", reason, missed=name == "fit")  # only --fit requests a check
    if evidence[Workload].machines:
        note += "; the command itself is not split, so this is for the whole model"
    try:
        predicted = predict(limit)
    except CannotCheck as obstacle:
        reason = f"the peak cannot be predicted, as {obstacle}"
        yield skip("memory", reason, evidence.runtime, missed=limit is not None)
        return
    peak = predicted.peak
    yield from (predicted, Measurements(peak_bytes=peak.total, working_bytes=peak.working))
    yield from report_limit(limit, note, evidence)
