"""validate-model's cache folder, which holds built environments and their self-test results."""

import functools
import hashlib
import os
from pathlib import Path


def own_cache() -> Path:
    """Our folder under ``XDG_CACHE_HOME``."""
    return (
        Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute()
        / "validate-model"
    )


@functools.cache
def own_code() -> str:
    """Hash this package's files, since an install from git changes with no new version."""
    digest = hashlib.sha256()
    for parent, folders, names in os.walk(Path(__file__).parents[1]):
        folders[:] = sorted(set(folders) - {"__pycache__"})
        for name in sorted(names):
            digest.update(Path(parent, name).read_bytes())
    return digest.hexdigest()
