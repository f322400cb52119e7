"""Read a target's snapshot, and settle how deep to go."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from validate_model.inquiry.case import Case
from validate_model.loaders.folder import read_folder, read_lone_config
from validate_model.loaders.targets import HubRepo, locate
from validate_model.loaders.worker import Progress, Worker
from validate_model.schema.errors import CannotCheck
from validate_model.schema.options import Depth, Options
from validate_model.schema.snapshot import ADAPTER_CONFIG, CONFIG, matches

_WEIGHT_SUFFIXES = (".safetensors", ".gguf", ".bin", ".npz", ".pt", ".pth")


def open_case(
    target: str,
    options: Options,
    worker: Worker,
    progress: Progress,
    cleanup: ExitStack,
    pinned: HubRepo | None = None,
) -> Case:
    location = pinned or locate(target)
    if isinstance(location, Path) and not location.is_dir():
        if location.name == ADAPTER_CONFIG:
            return open_case(str(location.parent), options, worker, progress, cleanup)
        if location.suffix in _WEIGHT_SUFFIXES:
            raise CannotCheck(f"{target} is a weight file; name the folder that holds it")
        if options.depth in (None, "config") and not options.pre_publish:
            return Case(
                options, worker, progress, cleanup, location, read_lone_config(target, location)
            )
        if location.name != CONFIG:
            raise CannotCheck(
                f"{target} is a lone config, so it can be checked at --depth config only"
            )
        location = location.parent
    reading = {"with_code": options.trust_remote_code, "with_headers": options.depth != "config"}
    if isinstance(location, HubRepo):
        from validate_model.loaders import hub, hub_cache

        snapshot = hub.read_repo(target, location, progress=progress, **reading)
        weights = [name for name in snapshot.sizes if matches(name, "model*.safetensors")]
        weights = weights or [name for name in snapshot.sizes if matches(name, "*.safetensors")]
        if weights and snapshot.folder is None:
            snapshot.folder = hub_cache.cached_folder(location, snapshot, weights)
    else:
        snapshot = read_folder(target, location, select=_selector(location, options), **reading)
    depth = options.depth or ("weights" if snapshot.folder or options.against else "headers")
    return Case(options, worker, progress, cleanup, location, snapshot, depth)


def open_related(case: Case, target: str, role: str, depth: Depth | None) -> Case:
    """A second repo, such as a base or a source, on the same worker."""
    own = case.options
    options = Options(depth=depth, trust_remote_code=own.trust_remote_code, timeout=own.timeout)
    try:
        return open_case(target, options, case.worker, case.progress, case.cleanup)
    except CannotCheck as obstacle:
        advice = "; --base names another" if "base" in role else ""
        raise CannotCheck(f"{role}: {obstacle}{advice}") from None


def _selector(folder: Path, options: Options) -> Callable[[list[str]], list[str]]:
    if not options.pre_publish:
        return list
    from validate_model.loaders.upload import sent_files

    return lambda names: sent_files(folder, names)
