"""Embeddings and rerankers: what the repo declares, beside what the runtime does."""

from collections.abc import Iterator
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import numpy as np

from validate_model.analysis.diagnosis.causes import Load
from validate_model.analysis.repo import sentence_modules
from validate_model.analysis.repo.sentence_modules import Declared, SentencesDiffer, Truncation
from validate_model.analysis.repo.weight_files import WeightFiles
from validate_model.analysis.twin.shrinking import ordinary_ids
from validate_model.loaders.staging import staged
from validate_model.loaders.targets import Target
from validate_model.pipeline import needs
from validate_model.pipeline.session import Session, yields
from validate_model.pipeline.stages import own_twin, weights
from validate_model.pipeline.stages.memory import build_of
from validate_model.schema.errors import CannotCheck, installing
from validate_model.schema.evidence import Evidence
from validate_model.schema.results import Measurements
from validate_model.schema.snapshot import INDEX
from validate_model.worker.protocol import EncoderFacts, Job

_LONGEST_PADDING = 512


@yields(Declared)
def declare(session: Session, evidence: Evidence) -> Iterator[Declared]:
    if declared := sentence_modules.declared(evidence[Target].snapshot):
        yield declared


@yields(EncoderFacts, Truncation)
def encode(session: Session, evidence: Evidence) -> Iterator[object]:
    worker, declared = session.trials(evidence).worker, evidence.get(Declared)

    pads_left = bool((tokenizer := needs.own_tokenizer(evidence)) and tokenizer.pads_left)

    def on_twin(twin: Job, _: object) -> EncoderFacts:
        ids, dtype = ordinary_ids(twin.config, 16), build_of(evidence[Load]).dtype
        longest, is_packed = _past_any_window(twin.config), bool(evidence[Load].attempt.quantized)
        return worker.encoder_twin(twin, ids, pads_left, dtype, longest, is_packed)

    yield (facts := own_twin.with_twin(session, evidence, on_twin))
    if declared and declared.longest and tokenizer:
        yield Truncation(
            declared.longest, worker.longest_input(evidence[Load].job, declared.longest)
        )
    if declared and declared.pooling and not (facts.pooling or facts.failure):
        raise CannotCheck("how the runtime pools this model could not be told")


def _past_any_window(config: dict[str, Any]) -> int:
    """A length at which the last of the padding lies beyond the window of a short text."""
    windows = [config.get(key) for key in ("local_attention", "sliding_window", "attention_window")]
    length = 16 + max((size for size in windows if isinstance(size, int)), default=0)
    return min(length, _LONGEST_PADDING, config.get("max_position_embeddings") or length)


def beside_sentence_transformers(session: Session, evidence: Evidence) -> Iterator[object]:
    target, facts = evidence[Target], evidence.get(EncoderFacts)
    if find_spec("sentence_transformers") is None:
        raise CannotCheck(f"--reference needs sentence-transformers: {installing('reference')}")
    if facts is None or facts.failure or needs.own_tokenizer(evidence) is None:
        return
    paths = weights.weight_paths(session, evidence)
    ours = session.trials(evidence).worker.embed(evidence[Load].stated, paths)
    # Without the repo's other files, so that no pickle is opened.
    folder = session.cleanup.enter_context(staged(target.snapshot.contents))
    (folder / "model.safetensors").unlink()
    for name, path in zip(evidence[WeightFiles].names, paths, strict=True):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).symlink_to(path)
    if INDEX in target.snapshot.contents:
        (folder / INDEX).write_bytes(target.snapshot.contents[INDEX])
    job = replace(evidence[Load].stated, folder=str(folder), tensors=None)
    theirs = session.reference(target).sentences(job, list(ours))
    cosines = (
        np.dot(a, b) / (np.linalg.norm(a) * np.linalg.norm(b)) if len(a) == len(b) else 0
        for a, b in zip(ours.values(), theirs, strict=True)
    )
    lengths = len(next(iter(ours.values()))), len(theirs[0])
    yield SentencesDiffer(cosine := float(np.nan_to_num(min(cosines))), *lengths)
    yield Measurements(reference_cosine=cosine)
