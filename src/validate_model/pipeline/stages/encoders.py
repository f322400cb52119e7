"""Stages that compare an embedding model's or reranker's settings with what the runtime does."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from validate_model.analysis.diagnosis.causes import LoadResult
from validate_model.analysis.repo import sentence_modules
from validate_model.analysis.repo.sentence_modules import (
    SentenceSettings,
    Truncation,
)
from validate_model.analysis.twin.shrinking import ordinary_ids
from validate_model.loaders.targets import Target
from validate_model.pipeline import needs
from validate_model.pipeline.session import Session
from validate_model.pipeline.stage import stage
from validate_model.pipeline.stages import own_twin
from validate_model.pipeline.stages.memory import build_of
from validate_model.runtimes.registry import Runtime
from validate_model.schema.errors import CannotCheck
from validate_model.schema.evidence import Evidence
from validate_model.worker.protocol import EncoderFacts, Job

_MAX_PADDED_LENGTH = 512


def _is_encoder(evidence: Evidence) -> bool:
    return needs.is_model(evidence) and "encoding" in evidence[Runtime].task.stages


def _is_embedding_model(evidence: Evidence) -> bool:
    return needs.is_model(evidence) and "pooling" in evidence[Runtime].task.stages


@stage(
    "encoding",
    depth="headers",
    applies=_is_embedding_model,
    needs=needs.architecture_is_supported,
    reported=False,
    yields=(SentenceSettings,),
)
def declare(session: Session, evidence: Evidence) -> Iterator[SentenceSettings]:
    """Yield what the repo's sentence-transformers files declare."""
    if declared := sentence_modules.declared(evidence[Target].snapshot):
        yield declared


@stage(
    "encoding",
    depth="headers",
    applies=_is_encoder,
    needs=needs.model_loads,
    yields=(EncoderFacts, Truncation),
)
def encode(session: Session, evidence: Evidence) -> Iterator[object]:
    """Find how the runtime pools, pads and truncates, on a tiny copy of the encoder."""
    worker, declared = session.workers(evidence).worker, evidence.get(SentenceSettings)

    pads_left = bool((tokenizer := needs.usable_tokenizer(evidence)) and tokenizer.pads_left)

    def on_twin(twin: Job, _: object) -> EncoderFacts:
        ids, dtype = ordinary_ids(twin.config, 16), build_of(evidence[LoadResult]).dtype
        longest, is_packed = (
            _padded_length_past_window(twin.config),
            bool(evidence[LoadResult].attempt.quantized),
        )
        facts = worker.encoder_twin(twin, ids, pads_left, dtype, longest, is_packed)
        later = None if facts.failure else worker.failure_after_a_batch(twin, ids, pads_left)
        # Retry on Metal's code path: an error that only the CPU path raises is not the model's
        # fault.
        if later:
            later = session.tracing_worker(evidence)[0].failure_after_a_batch(twin, ids, pads_left)
        return replace(facts, after_batch=later)

    yield (facts := own_twin.with_twin(session, evidence, on_twin))
    if declared and declared.longest and tokenizer:
        yield Truncation(
            declared.longest, worker.longest_input(evidence[LoadResult].job, declared.longest)
        )
    if declared and declared.pooling and not (facts.pooling or facts.failure):
        raise CannotCheck("how the runtime pools this model could not be told")


def _padded_length_past_window(config: dict[str, Any]) -> int:
    """Choose a padded length at which the last pad token's attention window holds only padding."""
    windows = [config.get(key) for key in ("local_attention", "sliding_window", "attention_window")]
    length = 16 + max((size for size in windows if isinstance(size, int)), default=0)
    return min(length, _MAX_PADDED_LENGTH, config.get("max_position_embeddings") or length)
