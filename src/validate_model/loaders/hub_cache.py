"""The Hub cache: download into it, and read from it when the Hub is out of reach."""

import hashlib
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from huggingface_hub import get_token
from huggingface_hub.errors import CachedRepoTreeNotFoundError

from validate_model.loaders.folder import read_folder
from validate_model.loaders.hub_http import cache_folder, endpoint
from validate_model.loaders.targets import HubName, HubRepo
from validate_model.schema.errors import CannotCheck
from validate_model.schema.snapshot import (
    ADAPTER_CONFIG,
    CONFIG,
    INDEX,
    TOKENIZER,
    Snapshot,
    gguf_files,
    is_loaded,
    stays_inside,
)

_DOWNLOAD_SILENCE_SECONDS = 40.0
Download = Callable[[str, list[str], dict[str, Any], float], None]


def cached_snapshot(repo: HubRepo, commit: str) -> Path:
    """The cache's folder for a commit, whether or not it exists."""
    return _repo_cache_folder(repo) / "snapshots" / commit


def cached_folder(repo: HubRepo, snapshot: Snapshot, names: list[str]) -> Path | None:
    """The cache's folder for this commit, if it holds all of these files whole."""
    folder = cached_snapshot(repo, str(snapshot.revision))
    return folder if all(is_whole(folder / name, snapshot.sizes[name]) for name in names) else None


def download(
    repo: HubRepo,
    snapshot: Snapshot,
    names: list[str],
    fetch: Download,
) -> Path:
    """Download files of a commit into the Hub cache, and return their folder."""
    settings = {
        "revision": snapshot.revision,
        "endpoint": endpoint(),
        "cache_dir": cache_folder(),
        "token": get_token() or False,
    }
    fetch(repo.id, names, settings, _DOWNLOAD_SILENCE_SECONDS)
    if folder := cached_folder(repo, snapshot, names):
        # A download by commit does not write `refs/<branch>`, without which the branch cannot be
        # found offline.
        if repo.revision != snapshot.revision and stays_inside(repo.revision):
            reference = _repo_cache_folder(repo) / "refs" / repo.revision
            reference.parent.mkdir(parents=True, exist_ok=True)
            reference.write_text(str(snapshot.revision))
        return folder
    raise damaged_copy(repo)


def damaged_copy(repo: HubRepo) -> CannotCheck:
    """Make the error for a cached repo whose files no longer match their hashes."""
    return CannotCheck(
        f"the cached copy of {repo.id} is damaged; run `hf cache rm model/{repo.id}`", "damaged"
    )


def is_damaged(path: Path) -> bool:
    """Whether a cached file's hash differs from the hash in its blob's file name."""
    blob = path.resolve()
    if not re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", blob.name) or not blob.is_file():
        return False
    return content_hash(blob, large=len(blob.name) == 64) != blob.name


def content_hash(path: Path, *, large: bool) -> str:
    """Hash a file as the Hub does: with SHA-256 if it is in LFS, else as a git blob."""
    digest = hashlib.sha256() if large else hashlib.sha1(b"blob %d\0" % path.stat().st_size)
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: digest).hexdigest()


def is_whole(path: Path, size: int | None) -> bool:
    """Whether a file exists, and has the size that the Hub lists, if it lists one."""
    return path.is_file() and size in (None, path.stat().st_size)


def _repo_cache_folder(repo: HubRepo) -> Path:
    return Path(cache_folder()) / f"models--{repo.id.replace('/', '--')}"


def cached_revision(repo: HubRepo) -> Path | None:
    """The cache's folder for a branch, tag or commit, if it has one."""
    reference = _repo_cache_folder(repo) / "refs" / repo.revision
    try:
        commit = reference.read_text().strip() if reference.is_file() else repo.revision
        folder = cached_snapshot(repo, commit)
        return folder if commit and folder.is_dir() else None
    except (OSError, ValueError):
        raise damaged_copy(repo) from None


def is_known_absent(folder: Path, name: str) -> bool:
    """Whether huggingface_hub has cached that the revision in ``folder`` has no such file."""
    return (folder.parents[1] / ".no_exist" / folder.name / name).is_file()


def cached_models() -> list[HubName]:
    """List the ids of the models in the Hub cache.

    Where ``main`` is not cached, the id ends in the commit that was fetched last.
    """
    names = []
    for home in sorted(Path(cache_folder()).glob("models--*")):
        name = home.name.removeprefix("models--").replace("--", "/")
        try:
            commits = [path for path in (home / "snapshots").iterdir() if path.is_dir()]
            if not commits:
                continue
            if cached_revision(HubRepo(name)) is None:
                name += f"@{max(commits, key=lambda path: path.stat().st_mtime).name}"
        except FileNotFoundError:
            # The repo has no `snapshots` folder, so none of its files was ever downloaded.
            continue
        except (OSError, CannotCheck):
            # The repo is listed anyway, so that checking it reports what is wrong with its cached
            # copy.
            pass
        names.append(HubName(name))
    return names


def read_cached(
    name: str, repo: HubRepo, why: str, with_code: bool, with_headers: bool
) -> Snapshot:
    """Read a repo's snapshot from the cache alone; raise ``CannotCheck`` if it is partial.

    A file that the cache lacks may well be on the Hub, so it must not be reported as missing.
    """
    if (folder := cached_revision(repo)) is None:
        raise CannotCheck(f"{repo.id} is not a local path and is not cached, and {why}", "offline")
    snapshot = read_folder(name, folder, with_code=with_code, with_headers=with_headers)
    described = not snapshot.contents.keys().isdisjoint((CONFIG, ADAPTER_CONFIG))
    whole = described and (
        not with_headers or _cache_has_every_loaded_file(repo, folder.name, snapshot)
    )
    if not (whole or gguf_files(snapshot.sizes)):
        raise CannotCheck(f"only part of {repo.id} is cached, and {why}", "offline")
    suspect = [*snapshot.contents, *(n for n, header in snapshot.headers.items() if header.defect)]
    if any(is_damaged(folder / file) for file in suspect):
        raise damaged_copy(repo)
    return replace(snapshot, caveat=f"the cached copy was checked, which may be out of date: {why}")


def _cache_has_every_loaded_file(repo: HubRepo, commit: str, snapshot: Snapshot) -> bool:
    """Whether the cache holds every file of a repo that a runtime would open.

    This uses the file listing that ``snapshot_download`` caches. Without that listing, it looks for
    the files that any model needs.
    """
    from huggingface_hub import get_cached_repo_tree

    try:
        listing = get_cached_repo_tree(repo.id, revision=commit, cache_dir=cache_folder())
    except (CachedRepoTreeNotFoundError, ValueError):
        # The cached file listing is absent or damaged.
        listing = []
    lacking = {file.path for file in listing if is_loaded(file.path)} - snapshot.sizes.keys()
    # Beside tokenizer.json, the older vocabulary files go unread.
    spare = ("vocab", "merges", "tokenizer.model") if TOKENIZER in snapshot.sizes else ()
    shards = re.findall(rb'"([^"]+\.safetensors)"', snapshot.contents.get(INDEX, b""))
    counts = {int(n) for file in snapshot.headers for n in re.findall(r"-of-(\d+)\.", file)}
    return (
        all(name.startswith(spare) for name in lacking)
        and (
            bool(listing)
            or any(f.startswith(("vocab", "tokenizer.", "adapter")) for f in snapshot.sizes)
        )
        and len(snapshot.headers) >= max(counts, default=1)
        and all(shard.decode(errors="replace") in snapshot.headers for shard in set(shards))
    )
