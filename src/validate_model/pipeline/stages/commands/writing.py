"""Dry-run ``convert`` and ``fuse``, and check the model that they would write."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from validate_model.analysis.commands import outputs
from validate_model.analysis.commands.outcomes import CommandChecked, CommandRaised
from validate_model.analysis.commands.outputs import Destination, Written, WrittenModel
from validate_model.analysis.diagnosis.causes import LoadResult
from validate_model.analysis.memory.footprint import bits_per_weight
from validate_model.analysis.memory.macs import MemoryLimit
from validate_model.analysis.memory.peaks import PredictedPeak
from validate_model.loaders.targets import Target
from validate_model.loaders.temporary_folders import temporary_folder
from validate_model.pipeline import needs
from validate_model.pipeline.session import Session
from validate_model.pipeline.stage import skip, stage
from validate_model.pipeline.stages.commands.peaks import reported_peak
from validate_model.pipeline.stages.memory import build_of
from validate_model.rules.judging import judge
from validate_model.runtimes.metal import exports_shapes, metal_of
from validate_model.runtimes.registry import Runtime
from validate_model.schema.commands import Command
from validate_model.schema.errors import CannotCheck
from validate_model.schema.evidence import Evidence
from validate_model.schema.results import Measurements, Stage
from validate_model.worker.protocol.commands import WriteOutcome

# The stages for the output of a config-only source. It has no tokenizer, so it is only loaded.
_WITHOUT_TEXT = ("config", "files", "staging", "mapping", "trace", "meaning")
# Settings that a dry run cannot honour: the value that is used instead, and the reason.
_NOT_RUN = {
    "quant_method": ("rtn", "`--quant-method` needs real values, so plain rounding was run"),
    "mtp": (False, "the drafter of `--mtp` was not extracted"),
}


@stage(
    "command",
    applies=lambda evidence: evidence[Command].writes_a_model,
    needs=needs.model_and_tokenizer_load,
    yields=(
        CommandChecked,
        CommandRaised,
        Written,
        WrittenModel,
        Destination,
        MemoryLimit,
        PredictedPeak,
    ),
)
def dry_run_command(session: Session, evidence: Evidence) -> Iterator[object]:
    """Run ``convert`` or ``fuse`` on stand-in weights, writing into a temporary folder."""
    command, load = evidence[Command], evidence[LoadResult]
    for key, (usual, reason) in _NOT_RUN.items():
        if command.settings.get(key, usual) != usual:
            yield skip("options", reason)
    scratch = session.cleanup.enter_context(temporary_folder({}))
    seen = _written(session, evidence, command, scratch)
    size, key = outputs.output_bytes(seen), command.declared.destination
    yield outputs.destination(command, evidence[Target], size, tuple(seen.files))
    yield CommandChecked(command)
    if seen.failure:
        yield CommandRaised(command, seen.failure)
        return
    yield Written(command, seen, load.attempt)
    if not size:
        return  # a rule reports the empty output
    name = command.settings.get("upload_repo") or command.path(key).name
    yield from _checked_output(session, evidence, scratch / "model", name, seen)

    def predict(_: MemoryLimit | None) -> PredictedPeak:
        if not seen.graphs:
            raise CannotCheck("this release's graph cannot be traced")
        held = 0
        if command.job == "fuse":  # fuse loads every weight, but convert streams them
            held = max(size, load.attempt.weight_bytes if load.job.tensors else 0)
        return PredictedPeak(outputs.writing_peak(seen, held), f"for {command.name}")

    note = "the peak is a prediction, for writing the largest files on a Mac"
    yield from reported_peak(session, evidence, predict, note)


def _written(session: Session, evidence: Evidence, command: Command, scratch: Path) -> WriteOutcome:
    job, runtime, worker = (
        evidence[LoadResult].stated,
        evidence[Runtime],
        session.workers(evidence).worker,
    )
    if job.tensors is None and not runtime.task.generates:
        raise CannotCheck(f"converting {runtime.task.noun} {evidence[Target].way_to('headers')}")
    if early := session.early_tokenizers.get(job.folder):  # that worker has loaded the tokenizer
        worker, job = early.worker, replace(job, folder=early.job.folder)
    environment_info = worker.process.environment_info()
    metal = metal_of(environment_info) if exports_shapes(environment_info) else None
    build = build_of(evidence[LoadResult])
    return worker.write_model(job, build, command.invocation, str(scratch), metal)


def _checked_output(
    session: Session, evidence: Evidence, folder: Path, name: str, seen: WriteOutcome
) -> Iterator[object]:
    """Check the model that the command wrote, and yield the evidence and the output's size."""
    source, runtime = evidence[Target], evidence[Runtime]
    trusted = session.access.trust_remote_code
    snapshot = outputs.predicted_output_snapshot("the output", folder, seen, with_code=trusted)
    if evidence[LoadResult].stated.tensors is None:
        session = session.keeping_to(_WITHOUT_TEXT)
    target = Target(folder, snapshot, "headers", name, source_name=source.original_name)
    written = session.examine_related(target, [runtime]).about(runtime.label)
    known = frozenset((finding.rule, finding.subject) for finding, _ in judge(evidence))
    yield WrittenModel(written, known)
    bits, load = seen.printed_bits, written.get(LoadResult)
    if bits is None and load and load.attempt.weight_count:
        bits = bits_per_weight(load.attempt)
    yield Measurements(output_bytes=outputs.output_bytes(seen), bits_per_weight=bits)
    missed = [s.reason for s in written.of_any_runtime(Stage) if s.missed and not s.blocked]
    if missed:
        yield skip("output", str(missed[0]), evidence.runtime)
    else:
        yield Stage(name="output", status="ran", runtime=evidence.runtime)
