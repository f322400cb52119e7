"""Fetch what a runtime needs from another Hub repo: a codec, a tokenizer or trusted code."""

from pathlib import Path

from huggingface_hub.utils import filter_repo_objects

from validate_model.loaders import hub, hub_cache
from validate_model.loaders.folder import list_files
from validate_model.loaders.hub_http import Unreachable
from validate_model.loaders.targets import HubRepo
from validate_model.schema.errors import CannotCheck
from validate_model.schema.snapshot import OTHER_FORMATS, Snapshot
from validate_model.worker.protocol import FileRequest

_PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")


def fetch_companion(
    wanted: FileRequest, download: hub_cache.Download, *, offline: bool, with_weights: bool
) -> Path:
    """Fetch the wanted files into the Hub cache and return their folder, or raise CannotCheck."""
    repo, need = HubRepo(wanted.repo, wanted.revision), f"the runtime also needs {wanted.repo}"
    try:
        if offline:
            raise Unreachable("--cached asks nothing of the Hub")
        commit = hub.resolve_commit(repo)
        sizes = {
            entry["path"]: entry.get("size") or None for entry in hub.list_tree(repo.id, commit)
        }
    except Unreachable as reason:
        folder = hub_cache.cached_revision(repo)
        held = list(list_files(folder)) if folder else []
        if folder is None or not (
            _select_requested_files(wanted, held) or _all_are_known_absent(folder, wanted)
        ):
            raise CannotCheck(f"{need}, which is not cached, and {reason}") from None
        return folder
    except CannotCheck as obstacle:
        raise CannotCheck(f"{need}: {obstacle}") from None
    snapshot, names = Snapshot(repo.id, sizes, commit), _select_requested_files(wanted, list(sizes))
    if folder := hub_cache.cached_folder(repo, snapshot, names):
        return folder
    if not with_weights and any(name.endswith((".safetensors", *OTHER_FORMATS)) for name in names):
        raise CannotCheck(f"{need}, whose weights are downloaded only at --depth weights", "depth")
    return hub_cache.download(repo, snapshot, names, download)


def _all_are_known_absent(folder: Path, wanted: FileRequest) -> bool:
    """Whether the cache records every requested file as absent, as optional files often are."""
    absent = [hub_cache.is_known_absent(folder, name) for name in wanted.patterns]
    return bool(absent) and all(absent)


def _select_requested_files(wanted: FileRequest, names: list[str]) -> list[str]:
    chosen = filter_repo_objects(
        names, allow_patterns=list(wanted.patterns) or None, ignore_patterns=list(wanted.left_out)
    )
    pickles = [
        name for name in names if name.endswith(_PICKLE_SUFFIXES) and name in wanted.patterns
    ]
    if pickles:
        raise CannotCheck(f"the runtime asks for `{pickles[0]}`, and pickles are never opened")
    return [name for name in chosen if not name.endswith(_PICKLE_SUFFIXES)]
