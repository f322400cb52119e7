"""Compare paths by the files that they name, since a Mac's disk ignores case."""

import os
from pathlib import Path


def is_same_file(one: Path, other: Path) -> bool:
    """Whether both paths exist, and name one file or folder."""
    try:
        return one.samefile(other)
    except (OSError, ValueError):
        return False


def lies_in(path: Path, folder: Path) -> bool:
    """Whether a path, which need not exist, is the folder or inside it once links are followed."""
    real = Path(os.path.realpath(path))
    return any(is_same_file(place, folder) for place in (real, *real.parents))


def nearest_existing(path: Path) -> Path:
    """The path itself if it exists, or else the innermost of its parents that does."""
    return next(place for place in (path, *path.parents) if place.exists())


def is_in_hub_cache(folder: Path) -> bool:
    """Whether a folder is part of the Hub cache's copy of a model."""
    real = Path(os.path.realpath(folder))
    places = (real, *real.parents)
    return any(p.name.lower().startswith("models--") and (p / "blobs").is_dir() for p in places)
