"""Models of sound, which load codecs, voices and vocabularies from files of their own."""

from collections.abc import Iterator
from pathlib import Path

from validate_model.analysis.diagnosis.causes import Load
from validate_model.analysis.diagnosis.loading import NoProcessor, Unexplained
from validate_model.loaders import staging
from validate_model.loaders.targets import Target
from validate_model.pipeline.session import Session, yields
from validate_model.pipeline.stages.weights import weight_paths
from validate_model.schema import limits
from validate_model.schema.evidence import Evidence
from validate_model.worker.protocol import Speech


def add_side_files(session: Session, target: Target, folder: Path) -> None:
    """Give a staged folder the repo's other files; hollow ones for weights that are not here."""
    snapshot = target.snapshot
    names = staging.side_files(snapshot)
    if snapshot.folder is None:
        for name, header in snapshot.headers.items():
            if name in names:
                staging.write_hollow(folder / name, header)
        small = (n for n in names if (snapshot.sizes[n] or 0) <= limits.SMALL_FILE_BYTES)
        names = [name for name in small if name not in snapshot.headers]
    if names:
        staging.link_into(folder, session.on_disk(target, names), names)


@yields(Speech, NoProcessor, Unexplained)
def speak(session: Session, evidence: Evidence) -> Iterator[object]:
    """Really synthesize the first audio of a short sentence."""
    target, job = evidence[Target], evidence[Load].stated
    names = staging.side_files(target.snapshot)
    staging.link_into(Path(job.folder), session.on_disk(target, names), names)
    speech = session.trials(evidence).worker.first_audio(job, weight_paths(session, evidence))
    if speech.failure is None:
        yield speech
    elif speech.failure.phase == "processor":
        yield NoProcessor(speech.failure)
    else:
        yield Unexplained(job, speech.failure)
