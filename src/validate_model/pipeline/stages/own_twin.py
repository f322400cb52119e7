"""Build the twin (a tiny copy of the model), and compare cached decoding with a full pass.

The comparison runs within the runtime, and so needs no torch.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

from validate_model.analysis.diagnosis.causes import LoadResult
from validate_model.analysis.repo.key_names import text_section
from validate_model.analysis.repo.stored_weights import ForwardPass
from validate_model.analysis.twin.divergences import SelfDisagreement
from validate_model.analysis.twin.shrinking import WINDOW, ordinary_ids, shrink_config
from validate_model.pipeline import needs
from validate_model.pipeline.session import Session
from validate_model.pipeline.stage import stage
from validate_model.pipeline.stages import weights
from validate_model.schema.errors import CannotCheck
from validate_model.schema.evidence import Evidence
from validate_model.schema.problems import value_at
from validate_model.worker.protocol import CacheMismatch, Job

T = TypeVar("T")
_ROUNDING_TOLERANCE = 0.25  # relative error; bfloat16 rounding alone gives about 0.02


def with_twin(session: Session, evidence: Evidence, use: Callable[[Job, dict[int, int]], T]) -> T:
    """Call ``use`` with a twin's job and special ids; on ``CannotCheck``, try a larger twin."""

    def attempt(*, gently: bool) -> T:
        config, ids = twin_config(session, evidence, gently=gently)
        job = evidence[LoadResult].job
        return use(replace(job, config=config, tensors=None, is_twin=True), ids)

    try:
        return attempt(gently=False)
    except CannotCheck as obstacle:
        try:
            return attempt(gently=True)
        except CannotCheck:
            raise obstacle from None


def twin_config(
    session: Session, evidence: Evidence, *, gently: bool, keeps_ids: bool = False
) -> tuple[dict[str, Any], dict[int, int]]:
    """Shrink the model's config to its twin's. The options are those of ``shrink_config``."""
    load = evidence[LoadResult]
    defaults = _defaults(load, session.transformers.with_defaults(load.job.config))
    if not load.job.generates:  # some encoders reject config keys that they do not use
        defaults = _without_token_ids(defaults)
    return shrink_config(load.job.config, defaults, gently=gently, keeps_ids=keeps_ids)


def _without_token_ids(config: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in config.items() if not key.endswith("token_id")}
    return {k: _without_token_ids(v) if isinstance(v, dict) else v for k, v in kept.items()}


def _defaults(load: LoadResult, usual: dict[str, Any]) -> dict[str, Any]:
    """Merge transformers' config defaults with the runtime's, which may use other key names."""
    section = text_section(load.job.config)
    own = {k: v for k, v in load.attempt.settings.items() if type(v) is int or not usual}
    own = {key: value for key, value in own.items() if not isinstance(value, dict)}
    inner = value_at(usual, section or text_section(usual)) or {}
    if section:
        return usual | {section[0]: own | inner}
    # transformers moves a flat config's text model into a section, but the twin's stays flat.
    return own | inner | {key: value for key, value in usual.items() if value is not inner}


def _forward_pass_is_clean(evidence: Evidence) -> bool:
    return (
        needs.forward_pass_is_finite(evidence)
        and needs.generates(evidence)
        and needs.model_loads(evidence)
    )


@stage(
    "forward",
    depth="weights",
    applies=needs.is_executed,
    needs=_forward_pass_is_clean,
    reported=False,
    yields=(SelfDisagreement,),
)
def check_cached_steps(session: Session, evidence: Evidence) -> Iterator[SelfDisagreement]:
    """Yield where decoding with the KV cache disagrees with a full forward pass, if it does."""
    worker, job = session.workers(evidence).worker, evidence[LoadResult].job

    def on_twin(twin: Job, _: object) -> tuple[CacheMismatch | None, bool]:
        mismatch = worker.twin_cache_mismatch(twin, ordinary_ids(twin.config, WINDOW + 8))
        short = mismatch and worker.twin_cache_mismatch(twin, ordinary_ids(twin.config, WINDOW - 2))
        has_window = bool(behaviour and behaviour.windows)
        return short or mismatch, has_window and short is None

    behaviour = evidence[LoadResult].attempt.behaviour
    try:
        mismatch, past_window = with_twin(session, evidence, on_twin)
    except CannotCheck:
        if evidence.get(ForwardPass) is None:
            raise
        mismatch, past_window = _on_real_weights(session, evidence), False
    if mismatch:
        window = min(behaviour.windows) if behaviour and past_window else None
        yield SelfDisagreement(
            mismatch, job.config.get("model_file") if job.trust_remote_code else None, window
        )


def _on_real_weights(session: Session, evidence: Evidence) -> CacheMismatch | None:
    """Compare a cached step with the same position in a prefill, on the real weights."""
    # Imported here because these modules load NumPy, which most checks do not need.
    from validate_model.analysis.twin.output_distance import centred
    from validate_model.analysis.twin.traces import errors_by_row
    from validate_model.pipeline.stages import passage

    job, ids = evidence[LoadResult].job, weights.prompt_ids(evidence)[0]
    cached, whole = (
        passage.scored(session, evidence, job, part).logprobs for part in (ids[:-1], ids)
    )
    errors = errors_by_row(centred(cached), centred(whole[:-1]))
    if errors[:-1].mean() > _ROUNDING_TOLERANCE:
        return CacheMismatch("future", "model", 0, float(errors[:-1].mean()))
    last = float(errors[-1])
    return (
        CacheMismatch("cache", "model", len(errors) - 1, last)
        if last > _ROUNDING_TOLERANCE
        else None
    )
