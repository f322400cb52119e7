"""Embeddings and rerankers: what the repo declares, beside what the runtime does."""

from collections.abc import Iterator
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import numpy as np

from validate_model.analysis.diagnosis.causes import LoadResult
from validate_model.analysis.repo import sentence_modules
from validate_model.analysis.repo.sentence_modules import (
    SentencesDiffer,
    SentenceSettings,
    Truncation,
)
from validate_model.analysis.repo.weight_files import WeightFiles
from validate_model.analysis.twin.shrinking import ordinary_ids
from validate_model.loaders.targets import Target
from validate_model.loaders.temporary_folders import temporary_folder
from validate_model.pipeline import needs
from validate_model.pipeline.session import Session
from validate_model.pipeline.stage import stage
from validate_model.pipeline.stages import own_twin, weights
from validate_model.pipeline.stages.memory import build_of
from validate_model.runtimes.registry import Runtime
from validate_model.schema.errors import CannotCheck, install_advice
from validate_model.schema.evidence import Evidence
from validate_model.schema.results import Measurements
from validate_model.schema.snapshot import INDEX
from validate_model.worker.protocol import EncoderFacts, Job

_LONGEST_PADDING = 512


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
    """Find how the runtime pools, pads and truncates, on a twin of the encoder."""
    worker, declared = session.workers(evidence).worker, evidence.get(SentenceSettings)

    pads_left = bool((tokenizer := needs.usable_tokenizer(evidence)) and tokenizer.pads_left)

    def on_twin(twin: Job, _: object) -> EncoderFacts:
        ids, dtype = ordinary_ids(twin.config, 16), build_of(evidence[LoadResult]).dtype
        longest, is_packed = (
            _past_any_window(twin.config),
            bool(evidence[LoadResult].attempt.quantized),
        )
        return worker.encoder_twin(twin, ids, pads_left, dtype, longest, is_packed)

    yield (facts := own_twin.with_twin(session, evidence, on_twin))
    if declared and declared.longest and tokenizer:
        yield Truncation(
            declared.longest, worker.longest_input(evidence[LoadResult].job, declared.longest)
        )
    if declared and declared.pooling and not (facts.pooling or facts.failure):
        raise CannotCheck("how the runtime pools this model could not be told")


def _past_any_window(config: dict[str, Any]) -> int:
    """A length at which the last of the padding lies beyond the window of a short text."""
    windows = [config.get(key) for key in ("local_attention", "sliding_window", "attention_window")]
    length = 16 + max((size for size in windows if isinstance(size, int)), default=0)
    return min(length, _LONGEST_PADDING, config.get("max_position_embeddings") or length)


def beside_sentence_transformers(session: Session, evidence: Evidence) -> Iterator[object]:
    """Embed two texts in the runtime and in sentence-transformers, and compare them."""
    target, facts = evidence[Target], evidence.get(EncoderFacts)
    if find_spec("sentence_transformers") is None:
        raise CannotCheck(
            f"--reference needs sentence-transformers: {install_advice('reference')}",
            "extra-missing",
        )
    if facts is None or facts.failure or needs.usable_tokenizer(evidence) is None:
        return
    paths = weights.weight_paths(session, evidence)
    ours = session.workers(evidence).worker.embed(evidence[LoadResult].stated, paths)
    # Without the repo's other files, so that no pickle is opened.
    folder = session.cleanup.enter_context(temporary_folder(target.snapshot.contents))
    (folder / "model.safetensors").unlink()
    for name, path in zip(evidence[WeightFiles].names, paths, strict=True):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).symlink_to(path)
    if INDEX in target.snapshot.contents:
        (folder / INDEX).write_bytes(target.snapshot.contents[INDEX])
    job = replace(evidence[LoadResult].stated, folder=str(folder), tensors=None)
    theirs = session.reference(target).sentences(job, list(ours))
    cosines = (
        np.dot(a, b) / (np.linalg.norm(a) * np.linalg.norm(b)) if len(a) == len(b) else 0
        for a, b in zip(ours.values(), theirs, strict=True)
    )
    lengths = len(next(iter(ours.values()))), len(theirs[0])
    yield SentencesDiffer(cosine := float(np.nan_to_num(min(cosines))), *lengths)
    yield Measurements(reference_cosine=cosine)
