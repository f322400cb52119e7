"""Read a target's snapshot, and choose the depth of the check."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from validate_model.loaders.folder import is_cached, read_folder, read_lone_config
from validate_model.loaders.targets import HubRepo, Target, locate
from validate_model.schema.errors import CannotCheck
from validate_model.schema.options import Options, Progress
from validate_model.schema.request import (
    CopiedFrom,
    Offline,
    PublishedAs,
    Request,
)
from validate_model.schema.snapshot import (
    ADAPTER_CONFIG,
    CONFIG,
    Snapshot,
    gguf_files,
    holds_adapter,
    matches,
)

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".npz", ".pt", ".pth")
_DATA_SUFFIXES = (".jsonl", ".csv", ".tsv", ".parquet")


def open_target(
    target: str, request: Request, progress: Progress, pinned: HubRepo | None = None
) -> Target:
    """Read a target's snapshot. ``pinned`` is its Hub repo, if already resolved by a sweep."""
    location, options = pinned or locate(target), request.options
    if isinstance(location, HubRepo) and request.get(Offline) is not None:
        location = replace(location, unreachable="--cached asks nothing of the Hub")
    elif isinstance(location, Path) and location.is_dir() and not (location / CONFIG).exists():
        _refuse_a_cache(target, location)
    if isinstance(location, Path) and not location.is_dir():
        if location.name == ADAPTER_CONFIG:
            return open_target(str(location.parent), request, progress)
        if gguf_files([location.name]):
            return Target(location, Snapshot(target, {location.name: None}), "config")
        _refuse_other_files(target, location)
        if options.depth in (None, "config") and not options.pre_publish:
            lone = read_lone_config(target, location, with_code=options.trust_remote_code)
            return Target(location, lone, "config")
        if location.name != CONFIG:
            raise CannotCheck(
                f"{target} is a lone config, so it can be checked at --depth config only"
            )
        location = location.parent
    reading = {"with_code": options.trust_remote_code, "with_headers": options.depth != "config"}
    if isinstance(location, HubRepo):
        snapshot = _read_from_the_hub(target, location, progress, **reading)
    else:
        snapshot = read_folder(target, location, select=_selector(location, options), **reading)
    depth = options.depth or ("weights" if snapshot.folder or options.against else "headers")
    published, copied = request.get(PublishedAs), request.get(CopiedFrom)
    name = published.name if published else model_name(location)
    source_name = copied.name if copied and not published else ""
    return Target(location, snapshot, depth, name, holds_adapter(snapshot.sizes), source_name)


def _read_from_the_hub(target: str, repo: HubRepo, progress: Progress, **reading: bool) -> Snapshot:
    """Read a Hub repo's snapshot, with its cached folder if all the weights are there."""
    from validate_model.loaders import hub, hub_cache

    snapshot = hub.read_repo(target, repo, progress=progress, **reading)
    weights = [name for name in snapshot.sizes if matches(name, "model*.safetensors")]
    weights = weights or [name for name in snapshot.sizes if matches(name, "*.safetensors")]
    if weights and snapshot.folder is None:
        return replace(snapshot, folder=hub_cache.cached_folder(repo, snapshot, weights))
    return snapshot


def _refuse_other_files(target: str, file: Path) -> None:
    if file.suffix in _WEIGHT_SUFFIXES:
        raise CannotCheck(f"{target} is a weight file; name the folder that holds it")
    if file.suffix in _DATA_SUFFIXES:
        raise CannotCheck(
            f"{target} is data, not a model; to check it for training, give the command: "
            f"--dry-run mlx_lm.lora --train --model MODEL --data {Path(target).parent}"
        )


def _refuse_a_cache(target: str, folder: Path) -> None:
    """Raise ``CannotCheck`` if the folder is a Hub cache, or a repo's top folder in one."""
    repo = folder.parent if folder.name == "snapshots" else folder
    if repo.name.startswith("models--") and (repo / "snapshots").is_dir():
        name = repo.name.removeprefix("models--").replace("--", "/")
        raise CannotCheck(
            f"{target} is the Hub cache's folder for {name}; name that, or use --cached"
        )
    if any(any(place.glob("models--*/snapshots")) for place in (folder, folder / "hub")):
        raise CannotCheck(
            f"{target} is a Hub cache; --cached checks every model in the one that HF_HOME names"
        )


def model_name(location: Path | HubRepo) -> str:
    """What a model is called: its Hub id, or the name of its folder."""
    if isinstance(location, HubRepo):
        return location.id
    # In the Hub cache, the folder is models--org--name/snapshots/commit.
    return location.parents[1].name.rpartition("--")[2] if is_cached(location) else location.name


def _selector(folder: Path, options: Options) -> Callable[[list[str]], list[str]]:
    """Return the file filter: all files, or before publishing only those that an upload sends."""
    if not options.pre_publish:
        return list
    from validate_model.loaders.upload import sent_files

    return lambda names: sent_files(folder, names)
