"""``--reference``: compare the image processor with transformers' own."""

from collections.abc import Iterator

from validate_model.analysis.blame.differences import ProcessorDiffers, pixels_differ
from validate_model.analysis.diagnosis.causes import LoadResult
from validate_model.loaders.targets import Target
from validate_model.pipeline.session import Session
from validate_model.pipeline.stage import skip, stage
from validate_model.schema.errors import CannotCheck
from validate_model.schema.evidence import Evidence


def _sees_images(evidence: Evidence) -> bool:
    load = evidence.get(LoadResult)
    return load is not None and load.stated.with_images


@stage("reference", applies=_sees_images, reported=False, yields=(ProcessorDiffers,))
def compare_processor(session: Session, evidence: Evidence) -> Iterator[object]:
    """Compare both processors on images large and small enough to trigger their size limits."""
    job = evidence[LoadResult].stated
    try:
        ours = session.workers(evidence).worker.processed_images(job)
        theirs = session.reference(evidence[Target]).images(job)
    except CannotCheck as obstacle:  # many mlx-vlm processors have no equivalent in transformers
        reason = f"the image processor was not compared: {obstacle}"
        yield skip("reference", reason, evidence.runtime, missed=False)
        return
    if what := pixels_differ(ours, theirs):
        yield ProcessorDiffers(what)
