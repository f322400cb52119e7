"""Write a pending repo to a new folder, which appears whole or not at all."""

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

_BAR = 20
_MOST_SPARE_BYTES = 2**24  # for headers, and for the file system's own records


def destination(name: str, sources: Iterable[Path | HubRepo]) -> Path:
    """Resolve the folder that ``--into`` names.

    Raises ``UsageError`` for a place where something could be lost.
    """
    folder = Path(name).expanduser().resolve()
    if folder.exists() and not (folder.is_dir() and _is_empty(folder)):
        kind = "is not empty" if folder.is_dir() else "is not a folder"
        raise UsageError(f"--into: {name} {kind}; name a new or an empty folder")
    for source in (source for source in sources if isinstance(source, Path)):
        if lies_in(folder, source):
            raise UsageError(f"--into: {name} lies inside {source}, which is never written to")
    if is_in_hub_cache(folder):
        raise UsageError(f"--into: {name} lies inside the Hub cache, which is never written to")
    return folder


def _is_empty(folder: Path) -> bool:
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
        needed += min(needed // 10 + 2**16, _MOST_SPARE_BYTES)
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
        bar = ("#" * round(share * _BAR)).ljust(_BAR, "-")
        progress(f"writing {folder.name} [{bar}] {share:.0%} of {size_in_words(total)}")

    # A folder that exists may be a mount point or a shell's working folder, so it must stay.
    is_new = not folder.exists()
    partial = (folder.parent if is_new else folder) / f".{folder.name}.{token_hex(4)}.partial"
    try:
        partial.mkdir(parents=True)
        _keep_mode(_original(pending, "."), partial)
        for name in sorted(sizes, key=_is_config):
            _create(pending, partial, name)
            _fill(pending, name, partial / name, tick)
            _keep_mode(_original(pending, name), partial / name, writable=False)
        if is_new:
            partial.replace(folder)
        else:
            _move_up(partial)
    except OSError as error:
        raise CannotCheck(f"{folder} was not written: {error.strerror or error}") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _is_config(name: str) -> bool:
    """Whether a file is the one that makes a folder a model.

    The config comes last, so that what a kill leaves behind is taken for no model.
    """
    return name in (CONFIG, ADAPTER_CONFIG)


def _original(pending: PendingRepo, name: str) -> Path | None:
    """The local file or folder whose permissions one in the copy takes, if there is one."""
    local = [file for file in pending.read if isinstance(file.target.location, Path)]
    places = [Path(str(file.target.location)) / name for file in reversed(local)]
    if name in pending.copied and pending.copied[name] in local:
        places.insert(0, pending.copied[name].path)
    if name.endswith(".safetensors"):  # it may have a new name
        places += (file.path for file in local if file.name.endswith(".safetensors"))
    return next(filter(Path.exists, places), None)


def _keep_mode(original: Path | None, copy: Path, *, writable: bool = True) -> None:
    if original is not None:
        owners = (0o700 if copy.is_dir() else 0o600) if writable else 0
        with contextlib.suppress(PermissionError):  # exFAT and some network disks have no modes
            copy.chmod(original.stat().st_mode & 0o777 | owners)


def _create(pending: PendingRepo, partial: Path, name: str) -> None:
    """Make an empty file and its folders, no more open than the originals, before any content."""
    for parent in reversed(Path(name).parents[:-1]):
        if not (partial / parent).exists():
            (partial / parent).mkdir()
            _keep_mode(_original(pending, str(parent)), partial / parent)
    (partial / name).touch()
    _keep_mode(_original(pending, name), partial / name)


def _fill(pending: PendingRepo, name: str, path: Path, tick: Callable[[int], None]) -> None:
    if name in pending.rewritten:
        with path.open("wb") as file:
            metadata = pending.snapshot.headers[name].metadata
            rewriting.write_file(file, pending.rewritten[name], metadata, tick)
    elif name in pending.copied:
        shutil.copyfile(pending.copied[name].path, path)
        tick(pending.snapshot.sizes[name] or 0)
    else:
        path.write_bytes(pending.snapshot.contents[name])


def _move_up(partial: Path) -> None:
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
