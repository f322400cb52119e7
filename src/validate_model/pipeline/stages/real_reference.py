"""The real weights beside transformers: the target's own, or those of its source."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from validate_model.analysis.diagnosis.causes import Load
from validate_model.analysis.repo.weight_files import usual_float, weight_map
from validate_model.analysis.twin.divergence_search import Outcome
from validate_model.analysis.twin.divergences import SourceCompared
from validate_model.analysis.twin.output_distance import kl_and_agreement, loss_of
from validate_model.analysis.twin.real_traces import RealTraces, rounding_of
from validate_model.analysis.twin.traces import Recorded
from validate_model.loaders.staging import staged
from validate_model.loaders.targets import Target
from validate_model.pipeline import needs
from validate_model.pipeline.session import Session
from validate_model.pipeline.stages import passage, weights
from validate_model.schema.errors import CannotCheck
from validate_model.schema.evidence import Evidence
from validate_model.schema.options import Options
from validate_model.schema.problems import changed
from validate_model.schema.results import Measurements
from validate_model.schema.snapshot import CONFIG, Snapshot
from validate_model.worker.protocol import Job

# Every layer's output is kept for each token, three times over.
_MOST_TOKENS = 512


class Unreadable(CannotCheck):
    """transformers cannot read these weights, so the twin's verdict stands alone."""


def image_prompt(session: Session, evidence: Evidence) -> tuple[list[int], str]:
    """Prepare an image with the repo's processor, and return the prompt's ids and its file."""
    file = str(session.cleanup.enter_context(staged({})) / "image.safetensors")
    return session.trials(evidence).worker.prepare_image(evidence[Load].job, file), file


def compare(session: Session, evidence: Evidence, outcome: Outcome) -> Iterator[object]:
    """Run the real weights in the runtime and in transformers, and compare them by layer."""
    load, options, source = evidence[Load], evidence[Options], evidence[Target]
    job = replace(load.job, config=changed(load.job.config, outcome.excused))
    theirs, ids = job.config, weights.prompt_ids(evidence)[0]
    if options.against:
        if options.adapter:
            raise Unreadable("transformers does not run the source with the adapter")
        source = session.open_related(options.against, "the source", "headers")
        theirs = changed(source.snapshot.json(CONFIG), outcome.excused)
        if (facts := needs.own_tokenizer(evidence)) and facts.passage_ids:
            ids = passage.tokenized(session, evidence, options.passage).windows[0][:_MOST_TOKENS]
    image = None
    if load.stated.with_images:
        ids, image = image_prompt(session, evidence)
    names = _read_by_transformers(source.snapshot, theirs, outcome, is_source=bool(options.against))
    files = [str(session.on_disk(source, names) / name) for name in names]
    folder = session.cleanup.enter_context(staged(source.snapshot.contents))
    reference, stored = session.reference(source), usual_float(load.job.tensors or {})

    def recorded(name: str, rounding: Any) -> Recorded:
        given = Job(
            str(folder),
            job.backend,
            theirs,
            None,
            job.trust_remote_code,
            with_images=bool(image),
            task=job.task,
        )
        trace = reference.real(given, files, ids, image, rounding, str(file := folder / name))
        if trace.failure:
            raise Unreadable(trace.failure.message)
        return Recorded.read(trace, file)

    exact, rounded = recorded("exact", None), recorded("rounded", rounding_of(load.attempt, stored))
    traces = RealTraces(_own_trace(session, evidence, job, ids, image, folder), exact, rounded)
    yield from filter(None, [traces.divergence(options.against)])
    yield Measurements(layer_errors=traces.layers())
    if options.against:
        kl, agreement = kl_and_agreement(exact.logits, traces.ours.logits)
        if not job.generates or image:  # no text is predicted
            yield SourceCompared(kl, agreement)
            return
        losses = loss_of(traces.ours.logits, ids), loss_of(exact.logits, ids)
        yield SourceCompared(kl, agreement, *losses, len(ids))


def _own_trace(
    session: Session, evidence: Evidence, job: Job, ids: list[int], image: str | None, folder: Path
) -> Recorded:
    paths, file = weights.weight_paths(session, evidence), folder / "ours.safetensors"
    trace = session.trials(evidence).worker.trace(job, paths, ids, image, str(file), 1)
    if trace.failure:
        raise CannotCheck(f"the real weights could not be traced: {trace.failure}")
    return Recorded.read(trace, file)


def _read_by_transformers(
    snapshot: Snapshot, config: dict[str, Any], outcome: Outcome, *, is_source: bool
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
