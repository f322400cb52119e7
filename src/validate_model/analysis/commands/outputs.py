"""Describe the model that a command would write: its files, destination and peak memory."""

import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from validate_model.analysis.memory.peaks import Peak, in_flight
from validate_model.analysis.memory.replay import replay
from validate_model.loaders.folder import read_folder
from validate_model.loaders.paths import is_same_file, nearest_existing
from validate_model.loaders.targets import HubRepo, Target
from validate_model.schema.commands import Command
from validate_model.schema.evidence import Evidence
from validate_model.schema.header import Header
from validate_model.schema.snapshot import Snapshot, matches
from validate_model.worker.protocol import LazyLoad
from validate_model.worker.protocol.commands import WriteOutcome


@dataclass(frozen=True)
class Written:
    """A dry-run command that wrote its output model. ``source`` is its loaded input model."""

    command: Command
    seen: WriteOutcome
    source: LazyLoad


@dataclass(frozen=True)
class WrittenModel:
    """The evidence from checking the model that a command would write.

    ``known`` holds the (rule, subject) pairs of the findings that the source model has already.
    """

    evidence: Evidence
    known: frozenset[tuple[str, str | None]]


@dataclass(frozen=True)
class Destination:
    """The current state of the folder that a command would write to."""

    command: Command
    # The name of the command's setting that holds the folder's path.
    key: str
    exists: bool
    # The path that prevents writing: a file, or a folder without write permission.
    blocked_by: Path | None
    is_source: bool
    # Weight files already in the folder that the command would not overwrite.
    stale: tuple[str, ...]
    needed_bytes: int
    download_bytes: int
    free_bytes: int


def output_bytes(seen: WriteOutcome) -> int:
    """The bytes of all the tensors that a command would write."""
    return sum(
        tensor.end - tensor.start for file in seen.files.values() for tensor in file.values()
    )


def predicted_output_snapshot(
    name: str, folder: Path, seen: WriteOutcome, *, with_code: bool
) -> Snapshot:
    """Build a snapshot from the small files in ``folder`` and the predicted weight headers."""
    snapshot = read_folder(name, folder, with_code=with_code, with_headers=False)
    headers = {file: Header(tensors, {"format": "mlx"}) for file, tensors in seen.files.items()}
    sizes = {
        file: max((t.end for t in tensors.values()), default=0)
        for file, tensors in seen.files.items()
    }
    return replace(snapshot, folder=None, headers=headers, sizes=snapshot.sizes | sizes)


def destination(
    command: Command, source: Target, size: int, files: tuple[str, ...] = ()
) -> Destination:
    """Inspect the folder to which a command would write weight ``files`` of ``size`` bytes."""
    path = command.path(key := command.declared.destination)
    home = nearest_existing(path)
    is_open = home.is_dir() and os.access(home, os.W_OK | os.X_OK)
    there = sorted(file.name for file in path.iterdir()) if is_open and home == path else []
    return Destination(
        command,
        key,
        exists=home == path,
        blocked_by=None if is_open else home,
        is_source=isinstance(source.location, Path) and is_same_file(source.location, path),
        stale=tuple(
            n for n in there if matches(n, "model*.safetensors") and files and n not in files
        ),
        needed_bytes=size,
        download_bytes=sum(_downloads(source, home)) if is_open else 0,
        free_bytes=shutil.disk_usage(home).free if is_open else 0,
    )


def _downloads(source: Target, beside: Path) -> Iterator[int]:
    """Yield the sizes of the weight files that must be downloaded to the disk of ``beside``."""
    if not isinstance(source.location, HubRepo) or source.snapshot.folder:
        return
    from validate_model.loaders.hub_http import cache_folder

    if nearest_existing(Path(cache_folder()).absolute()).stat().st_dev == beside.stat().st_dev:
        sizes = source.snapshot.sizes.items()
        yield from (size or 0 for name, size in sizes if matches(name, "model*.safetensors"))


def writing_peak(seen: WriteOutcome, held: int) -> Peak:
    """Predict the peak memory of writing the weights one file at a time.

    ``held`` is the number of bytes that the command keeps loaded throughout.
    """
    peaks = []
    for graph in seen.graphs:
        peak, largest, allocated = replay(graph)
        # `held` already includes the tensors of the file being written, so subtract them.
        working = peak - (graph.state_bytes if held else 0) + in_flight(allocated)
        peaks.append(Peak(held, 0, working, largest))
    return max(peaks, key=lambda peak: peak.total)
