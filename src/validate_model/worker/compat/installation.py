"""Report the packages in the worker's environment, and detect installed files that are missing."""

import contextlib
import functools
import hashlib
import importlib.util
import os
import platform
import re
import sys
from importlib import metadata
from importlib.machinery import PathFinder
from pathlib import Path

from ..protocol import EnvironmentInfo, calls

_LIBRARIES = ("mlx", "transformers", "tokenizers")
_RUNTIMES = ("mlx-lm", "mlx-vlm", "mlx-audio", "mlx-embeddings")
# Only code files are checked, since slim container images work without tests, headers or bytecode.
_CODE = re.compile(r"(?!\.\.|.*/tests?/).*\.(py|so|dylib|metallib)")


def environment_info(distribution: str) -> EnvironmentInfo:
    """Describe the environment, without importing the runtime."""
    versions = {}
    for name in (distribution, *_LIBRARIES):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    spec = importlib.util.find_spec(distribution.replace("-", "_"))
    if spec is None or spec.origin is None:
        return EnvironmentInfo(platform.python_version(), {}, "")
    folder = Path(spec.origin).parent
    # A checkout on the import path has no metadata, or hides that of an installed release.
    stated = (path.read_text("utf-8") for path in sorted(folder.glob("*version.py")))
    if match := re.search(r"__version__ = [\"']([^\"']+)", "".join(stated)):
        versions[distribution] = match[1]
    versions.setdefault(distribution, "0")
    newest = max(path.stat().st_mtime_ns for path in folder.glob("*.py"))
    modules = sorted(str(path) for path in folder.glob("*/*") if path.parent.name[0] != "_")
    listing = hashlib.sha256(str([m for m in modules if "__pycache__" not in m]).encode())
    return EnvironmentInfo(
        platform.python_version(), versions, f"{newest} {listing.hexdigest()}", str(folder)
    )


@functools.cache
def _recorded_code() -> dict[str, set[str]]:
    """Map each folder to the code files that the packages' RECORD files list in it."""
    folders: dict[str, set[str]] = {}
    for name in (*_RUNTIMES, *_LIBRARIES, "jinja2"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            package = metadata.distribution(name)
            root = package.locate_file("")
            for line in (package.read_text("RECORD") or "").splitlines():
                if _CODE.fullmatch(path := line.partition(",")[0]):
                    folder, _, file = path.rpartition("/")
                    folders.setdefault(f"{root}/{folder}", set()).add(file)
    return folders


@functools.cache
def _lost_from(folder: str, modified: int) -> set[str]:
    """Return a folder's missing files. ``modified``, its mtime, serves only as a cache key."""
    return _recorded_code()[folder] - set(os.listdir(folder))  # noqa: PTH208  (it is quicker)


@calls.lost_file.handler
def lost_file() -> str | None:
    """A file of the runtime or its libraries that was installed, and is no longer there."""
    for folder in _recorded_code():
        try:
            lost = _lost_from(folder, os.stat(folder).st_mtime_ns)  # noqa: PTH116
        except OSError:
            return folder
        if lost:
            return f"{folder}/{min(lost)}"
    return None


def import_from(folder: str) -> None:
    """Import one package from ``folder``, while its dependencies come from this environment."""
    package = Path(folder)

    class Finder:
        @staticmethod
        def find_spec(name: str, *_: object) -> object:
            return (
                PathFinder.find_spec(name, [str(package.parent)]) if name == package.name else None
            )

    sys.dont_write_bytecode = True
    sys.meta_path.insert(0, Finder)  # type: ignore[arg-type]
