"""``--reference``: compare the runtime with transformers, on a tiny copy and on real weights."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from validate_model.analysis.diagnosis.causes import LoadResult
from validate_model.analysis.diagnosis.second_traces import DiscardedBiases
from validate_model.analysis.meaning.ignored_keys import IgnoredKey
from validate_model.analysis.meaning.misreads import MisreadSearch, RopeMisread
from validate_model.analysis.repo.sentence_modules import SentencesDiffer, SentenceSettings
from validate_model.analysis.repo.stored_weights import ForwardPass
from validate_model.analysis.twin.divergence_search import DivergenceSearch, TwinOutcome
from validate_model.analysis.twin.divergences import (
    Divergence,
    OtherEpsilon,
    SelfDisagreement,
    SourceCompared,
    TwinCompared,
)
from validate_model.analysis.twin.shrinking import VOCABULARY, ordinary_ids, with_window
from validate_model.analysis.twin.twin_runs import Twins
from validate_model.loaders.targets import Target
from validate_model.loaders.temporary_folders import temporary_folder
from validate_model.pipeline import needs
from validate_model.pipeline.session import Session
from validate_model.pipeline.stage import Note, stage
from validate_model.pipeline.stages import own_twin, real_reference, sentence_reference
from validate_model.runtimes.registry import Runtime, Selection
from validate_model.schema.config_reading import ParsedConfig
from validate_model.schema.errors import CannotCheck
from validate_model.schema.evidence import Evidence
from validate_model.schema.options import Options
from validate_model.schema.phrasing import quote_names
from validate_model.schema.results import LayerError, Measurements
from validate_model.worker.protocol import Job, Meaning

_TWIN_PROMPT_TOKENS = 40


def _is_model_on_executed_runtime(evidence: Evidence) -> bool:
    return needs.is_model(evidence) and evidence[Runtime].is_executed


def _is_built_as_configured(evidence: Evidence) -> bool:
    load = evidence.get(LoadResult)
    return load is not None and not (load.unsupported or load.altered)


@stage(
    "reference",
    applies=_is_model_on_executed_runtime,
    needs=_is_built_as_configured,
    yields=(
        TwinCompared,
        Divergence,
        OtherEpsilon,
        SelfDisagreement,
        SourceCompared,
        SentencesDiffer,
    ),
)
def compare(session: Session, evidence: Evidence) -> Iterator[object]:
    """Compare the model's twin, and then its real weights, with transformers."""
    session.reference(evidence[Target])
    if "reference" not in evidence[Runtime].task.stages:
        raise CannotCheck(f"{evidence[Runtime].task.noun} is not compared with transformers")
    if not needs.model_loads(evidence):
        evidence = _build_from_config_alone(session, evidence)
    try:
        outcome = own_twin.with_twin(session, evidence, partial(_compare_twin, session, evidence))
    except CannotCheck as obstacle:
        if not (load := evidence[LoadResult]).stated.with_images:
            raise
        blind = replace(load, stated=replace(load.stated, with_images=False))
        yield from compare(session, evidence.plus(blind))
        raise CannotCheck(
            f"only the language model was compared; with an image, {obstacle}"
        ) from None
    notes = list(_comparison_caveats(evidence, outcome))
    yield TwinCompared(outcome.run.agrees)
    yield from filter(None, [outcome.epsilon, outcome.divergence])
    goes_on = not (outcome.divergence or needs.is_audio_model(evidence))
    if goes_on and evidence.get(ForwardPass) is None:
        # The forward stage checks the cached steps when it runs, so they are checked here only if
        # it did not.
        if needs.generates(evidence):
            yield from own_twin.check_cached_steps(session, evidence)
    elif goes_on and outcome.run.agrees and not evidence.all(DiscardedBiases):
        try:
            yield from _compare_real_weights(session, evidence, outcome)
        except real_reference.Unreadable as reason:
            notes.append(f"only the tiny test copy was compared: {reason}")
    layers = outcome.run.sides.errors_by_layer().items()
    yield Measurements(
        reference_error=outcome.run.error,
        layer_errors=tuple(LayerError(name=name, error=error) for name, error in layers),
    )
    if notes:
        yield Note("; ".join(notes))


def _compare_real_weights(
    session: Session, evidence: Evidence, outcome: TwinOutcome
) -> Iterator[object]:
    yield from real_reference.compare(session, evidence, outcome)
    if evidence.get(SentenceSettings) and not evidence[Options].against:
        yield from sentence_reference.beside_sentence_transformers(session, evidence)


def _comparison_caveats(evidence: Evidence, outcome: TwinOutcome) -> Iterator[str]:
    """Yield a note for each thing that the comparison on the tiny copy did not cover."""
    if outcome.unread:
        yield f"transformers ignores {quote_names(outcome.unread)}, so the test copy went without"
    sees = needs.generates(evidence) and evidence[Runtime].execution.sees_images
    if sees and evidence[ParsedConfig].has_tower and not evidence[LoadResult].stated.with_images:
        yield "the tiny test copy saw no image"
    if needs.is_audio_model(evidence):
        yield "a speech model is compared as a tiny test copy only, on made-up features"


@stage("reference", scope="target", reported=False)
def refuse_predictions(session: Session, evidence: Evidence) -> Iterator[object]:
    """Report ``--reference`` as missed if none of the runtimes is run here."""
    if not any(runtime.is_executed for runtime in evidence[Selection].runtimes):
        raise CannotCheck("--reference needs a runtime that is run here, such as mlx-lm")
    return iter(())


def _build_from_config_alone(session: Session, evidence: Evidence) -> Evidence:
    """Build the model without weights, so that a tiny copy is compared even if they do not load."""
    workers, job = session.workers(evidence), evidence[LoadResult].job
    config = {key: value for key, value in job.config.items() if "quantization" not in key}
    job = replace(job, config=config, tensors=None)
    if failure := (built := workers.worker.lazy_load(job)).failure:
        raise CannotCheck(f"the model is not built from its config: {failure}")
    search = MisreadSearch(workers, LoadResult(job, job, built))
    return evidence.plus(*search.misreads()).plus(LoadResult(job, search.job, built))


def _compare_twin(
    session: Session, evidence: Evidence, job: Job, special: dict[int, int]
) -> TwinOutcome:
    load, reference = evidence[LoadResult], session.reference(evidence[Target])
    workers, real = session.workers(evidence), load.job.config
    config = job.config
    ids, media = ordinary_ids(config, _TWIN_PROMPT_TOKENS), None
    if load.stated.with_images:
        prompt, media = real_reference.image_prompt(session, evidence)
        plain = iter(ordinary_ids(config, len(prompt)))
        ids = [special.get(i, i if i < VOCABULARY - 64 else next(plain)) for i in prompt]
        # An image's tokens may all attend to each other, so the sliding window is widened to hold
        # them, as it does in the real model.
        config = with_window(config, max(Counter(prompt).values()) + 4)
    elif needs.is_audio_model(evidence):
        # The transformers worker generates random audio features, and writes them to this file.
        media = str(session.cleanup.enter_context(temporary_folder({})) / "features.safetensors")
    flagged = {
        tuple(ignored.subject.split(".")): ignored.key.severity == "error"
        for ignored in evidence.all(IgnoredKey)
    }
    for misread in evidence.all(RopeMisread):
        if misread.remains or not misread.cure:
            flagged[("rope_parameters",)] = True
    meaning = workers.transformers.meaning(real) or Meaning({}, {}, frozenset())
    # Discarded biases are zeroed in the tiny copy. Whether they matter depends on their real
    # values, which their own rule checks.
    discarded = {n.rpartition(".")[2] for d in evidence.all(DiscardedBiases) for n in d.names}
    twins = Twins(workers.worker, reference, job, ids, media, tuple(discarded), meaning)
    return DivergenceSearch(twins, real, meaning, load.attempt.settings, flagged).outcome(config)
