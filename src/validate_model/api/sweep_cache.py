"""A cache of sweep results, keyed by commit, options and versions. Each entry is a JSON report."""

import contextlib
import hashlib
import json
import os
import tempfile
from pathlib import Path

from pydantic import ValidationError

from validate_model import __version__
from validate_model.loaders.hub_cache import cached_snapshot
from validate_model.loaders.hub_http import cache_folder, endpoint
from validate_model.loaders.targets import HubRepo
from validate_model.runtimes.own_cache import own_code
from validate_model.runtimes.registry import installed_version, profiles
from validate_model.schema.request import (
    Request,
)
from validate_model.schema.results import Report, Result

# The libraries, besides the runtimes, whose versions are part of the cache key.
_LIBRARIES = ("mlx", "transformers", "tokenizers", "torch", "sentence-transformers", "minijinja")


def entry_for(repo: HubRepo, commit: str, request: Request) -> Path:
    """Return the cache file for a result, named by a hash of everything that affects the result."""
    options = request.options
    # The default depth goes further once the weights are on disk.
    on_disk = options.depth is None and sorted(
        p.name for p in cached_snapshot(repo, commit).glob("*.safetensors")
    )
    runtimes = [profile.distribution for profile in profiles().values() if profile.execution]
    versions = [__version__, own_code(), *map(installed_version, (*runtimes, *_LIBRARIES))]
    key = json.dumps([endpoint(), repo.id, commit, repr(request), on_disk, versions])
    folder = (
        os.environ.get("VALIDATE_MODEL_CACHE") or Path(cache_folder()).parent / "validate-model"
    )
    return Path(folder) / f"{hashlib.sha256(key.encode()).hexdigest()}.json"


def read(entry: Path) -> Result | None:
    """Load a cached result; None if the entry is absent or damaged."""
    try:
        stored = json.loads(entry.read_bytes())
        (result,) = Report.model_validate(stored).results
    except (OSError, ValueError, ValidationError, RecursionError):
        return None
    return result if stored.get("checksum") == _checksum(stored["results"]) else None


def write(entry: Path, result: Result) -> None:
    """Store a result, unless something other than the repo's commit may change it."""
    # An adapter's base model may get new commits, and the cause of a missed stage may be temporary.
    if result.verdict == "incomplete" or any(stage.name == "adapter" for stage in result.stages):
        return
    if any(stage.missed and not stage.blocked for stage in result.stages):
        return
    if any(use.status == "unchecked" for use in result.uses):
        return
    if any(finding.rule == "template-broken" for finding in result.findings):
        return  # this finding may be due to a timeout
    stored = Report(results=(result,)).model_dump(mode="json")
    with contextlib.suppress(OSError):  # a cache that cannot be written only costs time
        entry.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=entry.parent) as scratch:
            unfinished = Path(scratch) / entry.name
            unfinished.write_text(json.dumps(stored | {"checksum": _checksum(stored["results"])}))
            unfinished.replace(entry)


def _checksum(results: object) -> str:
    return hashlib.sha256(json.dumps(results).encode()).hexdigest()
