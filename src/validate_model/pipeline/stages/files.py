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
from validate_model.pipeline.session import Session, yields
from validate_model.runtimes.registry import Runtime
from validate_model.schema.config_reading import ParsedConfig
from validate_model.schema.evidence import Evidence
from validate_model.schema.snapshot import gguf_files


@yields(Unreadable, WeightFile, WeightFiles)
def find(session: Session, evidence: Evidence) -> Iterator[object]:
    snapshot, earlier = evidence[Target].snapshot, evidence.of_any_runtime(WeightFiles)
    index = earlier[0].index if earlier else weight_files.weight_map(snapshot)
    files = weight_files.find(evidence[Runtime].profile, snapshot, index)
    files = weight_files.with_modules(files, evidence[Runtime], snapshot)
    if files.names or (evidence[ParsedConfig].config and not gguf_files(snapshot.sizes)):
        yield from (
            weight_files.describe_file(snapshot, n) for n in sorted(files.names + files.leftovers)
        )
        yield files


@yields(WeightFile)
def find_unopened(session: Session, evidence: Evidence) -> Iterator[WeightFile]:
    opened = {name for files in evidence.of_any_runtime(WeightFiles) for name in files.names}
    for name, header in evidence[Target].snapshot.headers.items():
        if name not in opened:
            yield WeightFile(name, header, opened=False)


@yields(LostShards)
def note_lost(session: Session, evidence: Evidence) -> Iterator[LostShards]:
    if (files := evidence.get(WeightFiles)) and files.lost:
        yield LostShards(files.lost)
