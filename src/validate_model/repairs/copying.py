"""Write a repaired repo to a new folder atomically, so that no partial copy is left."""

import contextlib
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from secrets import token_hex

from validate_model.loaders import rewriting
from validate_model.loaders.paths import is_in_hub_cache, lies_in, nearest_existing
from validate_model.loaders.targets import HubRepo
from validate_model.repairs.pending_repo import PendingRepo
from validate_model.schema.errors import CannotCheck, UsageError
from validate_model.schema.options import Progress
from validate_model.schema.sizes import size_in_words
from validate_model.schema.snapshot import ADAPTER_CONFIG, CONFIG, is_litter

_PROGRESS_BAR_WIDTH = 20
# The margin of disk space covers safetensors headers and the file system's own records.
_MAX_DISK_MARGIN_BYTES = 2**24


def destination(name: str, sources: Iterable[Path | HubRepo]) -> Path:
    """Resolve the folder that ``--into`` names.

    Raises ``UsageError`` if the folder is not empty, or lies inside a source or the Hub cache.
    """
    folder = Path(name).expanduser().resolve()
    if folder.exists() and not (folder.is_dir() and _is_empty_folder(folder)):
        kind = "is not empty" if folder.is_dir() else "is not a folder"
        raise UsageError(f"--into: {name} {kind}; name a new or an empty folder")
    for source in (source for source in sources if isinstance(source, Path)):
        if lies_in(folder, source):
            raise UsageError(f"--into: {name} lies inside {source}, which is never written to")
    if is_in_hub_cache(folder):
        raise UsageError(f"--into: {name} lies inside the Hub cache, which is never written to")
    return folder


def _is_empty_folder(folder: Path) -> bool:
    return all(is_litter(path.name) for path in folder.iterdir())


def require_room(pending: PendingRepo, folder: Path) -> None:
    """Raise ``UsageError`` unless the disks have room for the copy and its downloads."""
    wanted = [(folder, sum(size or 0 for size in pending.snapshot.sizes.values()))]
    wanted += (
        (file.path, file.target.snapshot.sizes[file.name] or 0)
        for file in pending.read
        if not file.path.exists()
    )
    disks = [(nearest_existing(path), size) for path, size in wanted]
    for place in dict(disks):
        needed = sum(size for other, size in disks if other.stat().st_dev == place.stat().st_dev)
        needed += min(needed // 10 + 2**16, _MAX_DISK_MARGIN_BYTES)
        if needed > (free := shutil.disk_usage(place).free):
            raise UsageError(
                f"--into: too little disk space: {size_in_words(needed)} is needed at {place}, and "
                f"{size_in_words(free)} is free"
            )


def write(pending: PendingRepo, folder: Path, progress: Progress) -> None:
    """Write a repaired repo to a hidden folder, and then move that into place."""
    sizes, done = pending.snapshot.sizes, 0
    total = sum(size or 0 for size in sizes.values()) or 1

    def tick(size: int) -> None:
        nonlocal done
        share = min((done := done + size) / total, 1)
        bar = ("#" * round(share * _PROGRESS_BAR_WIDTH)).ljust(_PROGRESS_BAR_WIDTH, "-")
        progress(f"writing {folder.name} [{bar}] {share:.0%} of {size_in_words(total)}")

    # An existing destination may be a mount point or a shell's working folder, so it is filled and
    # not replaced.
    is_new = not folder.exists()
    partial = (folder.parent if is_new else folder) / f".{folder.name}.{token_hex(4)}.partial"
    try:
        partial.mkdir(parents=True)
        _copy_permissions(_permission_source(pending, "."), partial)
        for name in sorted(sizes, key=_is_config):
            _create_empty_file(pending, partial, name)
            _write_file_contents(pending, name, partial / name, tick)
            _copy_permissions(_permission_source(pending, name), partial / name, writable=False)
        if is_new:
            partial.replace(folder)
        else:
            _move_entries_to_parent(partial)
    except OSError as error:
        raise CannotCheck(f"{folder} was not written: {error.strerror or error}") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _is_config(name: str) -> bool:
    """Whether a file is the model's or the adapter's config.

    The config is written last, so that an interrupted copy is not mistaken for a model.
    """
    return name in (CONFIG, ADAPTER_CONFIG)


def _permission_source(pending: PendingRepo, name: str) -> Path | None:
    """Find the local file or folder whose permissions a path in the copy should take, if any."""
    local = [file for file in pending.read if isinstance(file.target.location, Path)]
    places = [Path(str(file.target.location)) / name for file in reversed(local)]
    if name in pending.copied and pending.copied[name] in local:
        places.insert(0, pending.copied[name].path)
    if name.endswith(".safetensors"):
        # A repair may have renamed the weight file, so any source weight file will do.
        places += (file.path for file in local if file.name.endswith(".safetensors"))
    return next(filter(Path.exists, places), None)


def _copy_permissions(original: Path | None, copy: Path, *, writable: bool = True) -> None:
    if original is not None:
        owners = (0o700 if copy.is_dir() else 0o600) if writable else 0
        with contextlib.suppress(PermissionError):  # exFAT and some network disks have no modes
            copy.chmod(original.stat().st_mode & 0o777 | owners)


def _create_empty_file(pending: PendingRepo, partial: Path, name: str) -> None:
    """Create an empty file and its folders with the originals' permissions, before any content."""
    for parent in reversed(Path(name).parents[:-1]):
        if not (partial / parent).exists():
            (partial / parent).mkdir()
            _copy_permissions(_permission_source(pending, str(parent)), partial / parent)
    (partial / name).touch()
    _copy_permissions(_permission_source(pending, name), partial / name)


def _write_file_contents(
    pending: PendingRepo, name: str, path: Path, tick: Callable[[int], None]
) -> None:
    if name in pending.rewritten:
        with path.open("wb") as file:
            metadata = pending.snapshot.headers[name].metadata
            rewriting.write_file(file, pending.rewritten[name], metadata, tick)
    elif name in pending.copied:
        shutil.copyfile(pending.copied[name].path, path)
        tick(pending.snapshot.sizes[name] or 0)
    else:
        path.write_bytes(pending.snapshot.contents[name])


def _move_entries_to_parent(partial: Path) -> None:
    """Move a folder's entries into its parent: all of them, or none."""
    moved = []
    try:
        for entry in sorted(partial.iterdir(), key=lambda path: _is_config(path.name)):
            if not (is_litter(entry.name) and (partial.parent / entry.name).exists()):
                moved.append(entry.rename(partial.parent / entry.name))
    except BaseException:
        for entry in moved:
            entry.rename(partial / entry.name)
        raise
