"""``--reference`` for an embedding model: compare its vectors with sentence-transformers'."""

from collections.abc import Iterator
from dataclasses import replace
from importlib.util import find_spec

import numpy as np

from validate_model.analysis.diagnosis.causes import LoadResult
from validate_model.analysis.repo.sentence_modules import (
    SentencesDiffer,
)
from validate_model.analysis.repo.weight_files import WeightFiles
from validate_model.loaders.targets import Target
from validate_model.loaders.temporary_folders import temporary_folder
from validate_model.pipeline import needs
from validate_model.pipeline.session import Session
from validate_model.pipeline.stages import weights
from validate_model.schema.errors import CannotCheck, install_advice
from validate_model.schema.evidence import Evidence
from validate_model.schema.results import Measurements
from validate_model.schema.snapshot import INDEX
from validate_model.worker.protocol import EncoderFacts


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
    # The folder holds only the small files and the safetensors, so that sentence-transformers opens
    # no pickle.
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
