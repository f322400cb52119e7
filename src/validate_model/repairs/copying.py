"""Write a draft to a new folder, which appears whole or not at all."""

import secrets
import shutil
from collections.abc import Iterable
from pathlib import Path

from validate_model.loaders import rewriting
from validate_model.loaders.targets import HubRepo
from validate_model.repairs.draft import Draft
from validate_model.repairs.in_place import is_in_hub_cache
from validate_model.schema.errors import CannotCheck, UsageError
from validate_model.schema.options import Progress
from validate_model.schema.sizes import size_in_words
from validate_model.schema.snapshot import ADAPTER_CONFIG, CONFIG

_BAR = 20
_SPARE_BYTES = 2**24  # for headers, and for the file system's own records


def destination(name: str, sources: Iterable[Path | HubRepo]) -> Path:
    """Raises ``UsageError`` for a place where something could be lost."""
    folder = Path(name).expanduser().resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        kind = "is not empty" if folder.is_dir() else "is not a folder"
        raise UsageError(f"--into: {name} {kind}; name a new or an empty folder")
    for source in (source for source in sources if isinstance(source, Path)):
        if folder.is_relative_to(source.resolve()):
            raise UsageError(f"--into: {name} lies inside {source}, which is never written to")
    if is_in_hub_cache(folder):
        raise UsageError(f"--into: {name} lies inside the Hub cache, which is never written to")
    return folder


def _existing(path: Path) -> Path:
    return next(place for place in (path, *path.parents) if place.exists())


def require_room(draft: Draft, folder: Path) -> None:
    """For the copy, and for what has to be downloaded first."""
    wanted = [(folder, sum(size or 0 for size in draft.snapshot.sizes.values()))]
    wanted += (
        (file.path, file.target.snapshot.sizes[file.name] or 0)
        for file in draft.read
        if not file.path.exists()
    )
    disks = [(_existing(path), size) for path, size in wanted]
    for place in dict(disks):
        needed = sum(size for other, size in disks if other.stat().st_dev == place.stat().st_dev)
        if needed + _SPARE_BYTES > (free := shutil.disk_usage(place).free):
            raise UsageError(
                f"--into: too little disk space: {size_in_words(needed)} is needed at {place}, and "
                f"{size_in_words(free)} is free"
            )


def write(draft: Draft, folder: Path, progress: Progress) -> None:
    sizes, done = draft.snapshot.sizes, 0
    total = sum(size or 0 for size in sizes.values()) or 1

    def tick(size: int) -> None:
        nonlocal done
        share = min((done := done + size) / total, 1)
        bar = ("#" * round(share * _BAR)).ljust(_BAR, "-")
        progress(f"writing {folder.name} [{bar}] {share:.0%} of {size_in_words(total)}")

    partial = folder.with_name(f".{folder.name}.{secrets.token_hex(4)}.partial")
    try:
        partial.mkdir(parents=True)
        # The config comes last, so that what a kill leaves behind is taken for no model.
        for name in sorted(sizes, key=lambda name: name in (CONFIG, ADAPTER_CONFIG)):
            (path := partial / name).parent.mkdir(parents=True, exist_ok=True)
            if name in draft.rewritten:
                with path.open("wb") as file:
                    metadata = draft.snapshot.headers[name].metadata
                    rewriting.write_file(file, draft.rewritten[name], metadata, tick)
            elif name in draft.copied:
                shutil.copyfile(draft.copied[name].path, path)
                tick(sizes[name] or 0)
            else:
                path.write_bytes(draft.snapshot.contents[name])
        if folder.exists():
            shutil.copymode(folder, partial)
        partial.replace(folder)
    except OSError as error:
        raise CannotCheck(f"{folder} was not written: {error.strerror or error}") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)
