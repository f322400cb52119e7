"""Check the files that an upload would send for secrets, clutter and a model card."""

from collections.abc import Iterator
from pathlib import Path

from validate_model.analysis.repo.uploads import Card, Secret, Upload, read_card, text_chunks
from validate_model.analysis.repo.weight_files import Unreadable, WeightFile
from validate_model.loaders.folder import list_files
from validate_model.loaders.targets import Target
from validate_model.pipeline.session import Session
from validate_model.pipeline.stage import stage
from validate_model.pipeline.stages.config import runs_in
from validate_model.schema.errors import CannotCheck
from validate_model.schema.evidence import Evidence
from validate_model.schema.secrets import first_secret, holds_credentials
from validate_model.schema.snapshot import (
    ADAPTER_CONFIG,
    CONFIG,
    README,
    is_loaded,
    matches,
)


@stage("publishing", scope="target", yields=(Secret, Unreadable, Upload, Card))
def inspect(session: Session, evidence: Evidence) -> Iterator[object]:
    """Yield the upload's secrets, its list of files and its model card."""
    folder, snapshot = evidence[Target].location, evidence[Target].snapshot
    if not isinstance(folder, Path):
        raise CannotCheck("--pre-publish needs a local folder")
    names = tuple(name for name, size in snapshot.sizes.items() if size is not None)
    for name in names:
        if holds_credentials(name):
            yield Secret(name)
        elif found := first_secret(text_chunks(snapshot, folder, name)):
            yield Secret(name, *found)
    seen = {file.name for run in runs_in(evidence) for file in run.all(Unreadable)}
    yield from (
        Unreadable(n, why) for n, why in snapshot.unreadable.items() if n not in (*seen, *names)
    )
    is_adapter = ADAPTER_CONFIG in names
    opened = {file.name for file in evidence.of_any_runtime(WeightFile) if file.opened}
    unloaded = [n for n in names if matches(n, "*.safetensors") and n not in opened]
    omitted = sorted(n for n in list_files(folder) if is_loaded(n) and n not in snapshot.sizes)
    yield Upload(names, tuple(omitted), tuple(unloaded if opened and not is_adapter else ()))
    converted = any(header.metadata.get("format") == "mlx" for header in snapshot.headers.values())
    derived = is_adapter or converted or bool(snapshot.json(CONFIG).get("quantization"))
    yield read_card(folder / README, derived) if README in names else Card(None)
