"""The model that a command would write: its snapshot, its place on the disk, and its peak."""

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
    """A command that wrote its model, with the ``source`` as it was loaded."""

    command: Command
    seen: WriteOutcome
    source: LazyLoad


@dataclass(frozen=True)
class WrittenModel:
    """The check of what a command would write. ``known`` are the source's rules and subjects."""

    evidence: Evidence
    known: frozenset[tuple[str, str | None]]


@dataclass(frozen=True)
class Destination:
    """The folder that a command would write to, as it stands on this machine."""

    command: Command
    # The setting that names it.
    key: str
    exists: bool
    # What is in its way: a file, or a folder that cannot be written.
    blocked_by: Path | None
    is_source: bool
    # Weight files that lie there, and that the command would not replace.
    stale: tuple[str, ...]
    needed_bytes: int
    download_bytes: int
    free_bytes: int


def output_bytes(seen: WriteOutcome) -> int:
    """The bytes of all the tensors that a command would write."""
    return sum(
        tensor.end - tensor.start for file in seen.files.values() for tensor in file.values()
    )


def written_snapshot(name: str, folder: Path, seen: WriteOutcome, *, with_code: bool) -> Snapshot:
    """The small files in ``folder``, with the headers that the weight files would have."""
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
    """Look at the folder that a command writes to, for weight ``files`` of so many bytes in all."""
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
    """The sizes of the weights that would first be downloaded to the same disk."""
    if not isinstance(source.location, HubRepo) or source.snapshot.folder:
        return
    from validate_model.loaders.hub_http import cache_folder

    if nearest_existing(Path(cache_folder()).absolute()).stat().st_dev == beside.stat().st_dev:
        sizes = source.snapshot.sizes.items()
        yield from (size or 0 for name, size in sizes if matches(name, "model*.safetensors"))


def writing_peak(seen: WriteOutcome, held: int) -> Peak:
    """The peak of writing one file at a time, for a command that keeps ``held`` bytes loaded."""
    peaks = []
    for graph in seen.graphs:
        peak, largest, allocated = replay(graph)
        # What is held includes the file that is being written.
        working = peak - (graph.state_bytes if held else 0) + in_flight(allocated)
        peaks.append(Peak(held, 0, working, largest))
    return max(peaks, key=lambda peak: peak.total)
