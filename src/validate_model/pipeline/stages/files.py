"""Find the weight files that each runtime opens."""

from collections.abc import Iterator

from validate_model.analysis.repo import weight_files
from validate_model.analysis.repo.weight_files import (
    LostShards,
    Unreadable,
    WeightFile,
    WeightFiles,
)
from validate_model.loaders.targets import Target
from validate_model.pipeline import needs
from validate_model.pipeline.session import Session
from validate_model.pipeline.stage import stage
from validate_model.runtimes.registry import Runtime
from validate_model.schema.config_reading import ParsedConfig
from validate_model.schema.evidence import Evidence
from validate_model.schema.snapshot import gguf_files


@stage(
    "files",
    scope="files",
    depth="headers",
    applies=needs.has_checked_task,
    yields=(Unreadable, WeightFile, WeightFiles),
)
def find(session: Session, evidence: Evidence) -> Iterator[object]:
    """Yield the weight files that this runtime would open."""
    snapshot, earlier = evidence[Target].snapshot, evidence.of_any_runtime(WeightFiles)
    index = earlier[0].index if earlier else weight_files.weight_map(snapshot)
    files = weight_files.find(evidence[Runtime].profile, snapshot, index)
    files = weight_files.with_modules(files, evidence[Runtime], snapshot)
    if files.names or (evidence[ParsedConfig].config and not gguf_files(snapshot.sizes)):
        yield from (
            weight_files.describe_file(snapshot, n) for n in sorted(files.names + files.leftovers)
        )
        yield files


@stage(
    "files",
    scope="target",
    depth="headers",
    applies=needs.is_model,
    reported=False,
    yields=(WeightFile,),
)
def find_unopened(session: Session, evidence: Evidence) -> Iterator[WeightFile]:
    """Yield the weight files that no runtime would open."""
    opened = {name for files in evidence.of_any_runtime(WeightFiles) for name in files.names}
    for name, header in evidence[Target].snapshot.headers.items():
        if name not in opened:
            yield WeightFile(name, header, opened=False)


@stage("files", reported=False, yields=(LostShards,))
def note_lost(session: Session, evidence: Evidence) -> Iterator[LostShards]:
    """Yield the shards that this runtime needs, and the repo lacks."""
    if (files := evidence.get(WeightFiles)) and files.lost:
        yield LostShards(files.lost)
