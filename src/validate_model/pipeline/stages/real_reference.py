"""Compare the runtime with transformers on real weights: the repo's own, or its source's."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from validate_model.analysis.diagnosis.causes import LoadResult
from validate_model.analysis.repo.weight_files import usual_float, weight_map
from validate_model.analysis.twin.divergence_search import TwinOutcome
from validate_model.analysis.twin.divergences import SourceCompared
from validate_model.analysis.twin.output_distance import kl_and_agreement, loss_of
from validate_model.analysis.twin.real_traces import RealTraces, rounding_of
from validate_model.analysis.twin.traces import RecordedTrace
from validate_model.loaders.targets import Target
from validate_model.loaders.temporary_folders import temporary_folder
from validate_model.pipeline import needs
from validate_model.pipeline.session import Session
from validate_model.pipeline.stages import passage, weights
from validate_model.schema.errors import CannotCheck
from validate_model.schema.evidence import Evidence
from validate_model.schema.options import Options
from validate_model.schema.problems import with_changes
from validate_model.schema.results import Measurements
from validate_model.schema.snapshot import CONFIG, Snapshot
from validate_model.worker.protocol import Job

# The prompt is kept short, since three traces each hold every layer's output for every token.
_MAX_TRACED_TOKENS = 512


class Unreadable(CannotCheck):
    """transformers cannot read the real weights, so only the tiny copy is compared."""


def image_prompt(session: Session, evidence: Evidence) -> tuple[list[int], str]:
    """Prepare an image with the repo's processor, and return the prompt's ids and its file."""
    file = str(session.cleanup.enter_context(temporary_folder({})) / "image.safetensors")
    return session.workers(evidence).worker.prepare_image(evidence[LoadResult].job, file), file


def compare(session: Session, evidence: Evidence, outcome: TwinOutcome) -> Iterator[object]:
    """Run the real weights in the runtime and in transformers, and compare them by layer."""
    load, options, source = evidence[LoadResult], evidence[Options], evidence[Target]
    job = replace(load.job, config=with_changes(load.job.config, outcome.excused))
    theirs, ids = job.config, weights.prompt_ids(evidence)[0]
    if options.against:
        if options.adapter:
            raise Unreadable("transformers does not run the source with the adapter")
        source = session.open_related(options.against, "the source", "headers")
        theirs = with_changes(source.snapshot.json(CONFIG), outcome.excused)
        if (facts := needs.usable_tokenizer(evidence)) and facts.passage_ids:
            ids = passage.tokenized(session, evidence, options.passage).windows[0][
                :_MAX_TRACED_TOKENS
            ]
    media = None
    if load.stated.with_images:
        ids, media = image_prompt(session, evidence)
    names = _weight_files_for_transformers(
        source.snapshot, theirs, outcome, is_source=bool(options.against)
    )
    files = [str(session.on_disk(source, names) / name) for name in names]
    folder = session.cleanup.enter_context(temporary_folder(source.snapshot.contents))
    reference, stored = session.reference(source), usual_float(load.job.tensors or {})

    def recorded(name: str, rounding: Any) -> RecordedTrace:
        given = Job(
            str(folder),
            job.backend,
            theirs,
            None,
            job.trust_remote_code,
            with_images=bool(media),
            task=job.task,
        )
        trace = reference.real(given, files, ids, media, rounding, str(file := folder / name))
        if trace.failure:
            raise Unreadable(trace.failure.message)
        return RecordedTrace.read(trace, file)

    exact, rounded = recorded("exact", None), recorded("rounded", rounding_of(load.attempt, stored))
    traces = RealTraces(
        _trace_in_runtime(session, evidence, job, ids, media, folder), exact, rounded
    )
    yield from filter(None, [traces.divergence(options.against)])
    yield Measurements(layer_errors=traces.layers())
    if options.against:
        kl, agreement = kl_and_agreement(exact.logits, traces.ours.logits)
        if not job.generates or media:
            # An encoder or an image prompt predicts no text, so there is no loss to report.
            yield SourceCompared(kl, agreement)
            return
        losses = loss_of(traces.ours.logits, ids), loss_of(exact.logits, ids)
        yield SourceCompared(kl, agreement, *losses, len(ids))


def _trace_in_runtime(
    session: Session, evidence: Evidence, job: Job, ids: list[int], media: str | None, folder: Path
) -> RecordedTrace:
    paths, file = weights.weight_paths(session, evidence), folder / "ours.safetensors"
    trace = session.workers(evidence).worker.trace(job, paths, ids, media, str(file), 1)
    if trace.failure:
        raise CannotCheck(f"the real weights could not be traced: {trace.failure}")
    return RecordedTrace.read(trace, file)


def _weight_files_for_transformers(
    snapshot: Snapshot, config: dict[str, Any], outcome: TwinOutcome, *, is_source: bool
) -> list[str]:
    """The weight files that transformers opens. Raises ``Unreadable`` if it would misread them."""
    if config.get("quantization") or config.get("quantization_config"):
        advice = "" if is_source else "; --against SOURCE compares them"
        raise Unreadable(f"transformers does not read these quantized weights{advice}")
    listed_names = sorted(set((weight_map(snapshot) or {}).values()))
    names = ["model.safetensors"] if "model.safetensors" in snapshot.headers else listed_names
    names = names or sorted(name for name in snapshot.headers if "/" not in name)
    if not names or not set(names) <= snapshot.headers.keys():
        raise Unreadable(f"{snapshot.name} has no whole set of safetensors files")
    formats = {snapshot.headers[name].metadata.get("format") for name in names}
    if outcome.run.converts and "mlx" in formats:
        raise Unreadable("the weights were converted for MLX, so transformers would misread them")
    return names
