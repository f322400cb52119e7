"""Stages for audio models, which load codecs, voices and vocabularies from separate files."""

from collections.abc import Iterator
from pathlib import Path

from validate_model.analysis.diagnosis.causes import LoadResult
from validate_model.analysis.diagnosis.loading import NoProcessor, UnexplainedFailure
from validate_model.loaders import temporary_folders
from validate_model.loaders.targets import Target
from validate_model.pipeline import needs
from validate_model.pipeline.session import Session
from validate_model.pipeline.stage import stage
from validate_model.pipeline.stages.weights import weight_paths
from validate_model.runtimes.registry import Runtime
from validate_model.schema import limits
from validate_model.schema.evidence import Evidence
from validate_model.worker.protocol import FirstAudio


def link_audio_component_files(session: Session, target: Target, folder: Path) -> None:
    """Link an audio model's codec, voice and vocabulary files into its temporary folder.

    Weight files that are not downloaded are written as sparse files with only their headers.
    """
    snapshot = target.snapshot
    names = temporary_folders.side_files(snapshot)
    if snapshot.folder is None:
        for name, header in snapshot.headers.items():
            if name in names:
                temporary_folders.write_sparse_file(folder / name, header)
        small = (n for n in names if (snapshot.sizes[n] or 0) <= limits.SMALL_FILE_BYTES)
        names = [name for name in small if name not in snapshot.headers]
    if names:
        temporary_folders.link_into(folder, session.on_disk(target, names), names)


def _is_text_to_speech(evidence: Evidence) -> bool:
    return needs.is_executed(evidence) and "voice" in evidence[Runtime].task.stages


@stage(
    "voice",
    depth="weights",
    applies=_is_text_to_speech,
    needs=needs.forward_pass_is_finite,
    yields=(FirstAudio, NoProcessor, UnexplainedFailure),
)
def speak(session: Session, evidence: Evidence) -> Iterator[object]:
    """Run text-to-speech on a short sentence with the real weights, up to the first audio chunk."""
    target, job = evidence[Target], evidence[LoadResult].stated
    names = temporary_folders.side_files(target.snapshot)
    temporary_folders.link_into(Path(job.folder), session.on_disk(target, names), names)
    speech = session.workers(evidence).worker.first_audio(job, weight_paths(session, evidence))
    if speech.failure is None:
        yield speech
    elif speech.failure.phase == "processor":
        yield NoProcessor(speech.failure)
    else:
        yield UnexplainedFailure(job, speech.failure)
