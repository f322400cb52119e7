"""Import transformers and mlx-lm without the start-up work that a check has no use for."""

import contextlib
import functools
import hashlib
import importlib
import importlib.util
import marshal
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# transformers and mlx-lm import these names, which loads the whole Hub client. The worker gives
# them only local paths, so that import is deferred.
_HUB_NAMES = ("HfApi", "CommitOperationAdd", "ModelCard", "ModelCardData")


@contextlib.contextmanager
def importing_quickly(*, without_torch: bool = False) -> Iterator[None]:
    """Import transformers without loading the Hub client, and optionally without torch."""
    import huggingface_hub

    vars(huggingface_hub).update({name: _Deferred(name, (), {}) for name in _HUB_NAMES})
    # transformers imports torch wherever it finds it, which takes as long as all the rest.
    hidden = ("torch",) if without_torch and "torch" not in sys.modules else ()
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        _import_transformers()
        yield
    finally:
        for name in hidden:
            del sys.modules[name]
        for name in _HUB_NAMES:
            vars(huggingface_hub).pop(name, None)


class _Deferred(type):
    """Stands in for a class of huggingface_hub, which is imported only if it is called."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return getattr(sys.modules["huggingface_hub"], cls.__name__)(*args, **kwargs)


def _import_transformers() -> None:
    """Import transformers with a cached list of exports, to avoid reading 3,400 files twice."""
    spec = importlib.util.find_spec("transformers")
    if spec is None or spec.loader is None or "transformers" in sys.modules:
        return
    # The listing function must be replaced before the package's own code calls it.
    sys.modules["transformers"] = package = importlib.util.module_from_spec(spec)
    try:
        package.__version__ = importlib.import_module("importlib.metadata").version("transformers")  # type: ignore[attr-defined]
        helpers: Any = importlib.import_module("transformers.utils.import_utils")
        helpers.create_import_structure_from_path = _cache_exports_on_disk(
            helpers.create_import_structure_from_path
        )
        spec.loader.exec_module(package)
    except Exception:  # another release may be laid out otherwise; it is then imported as usual
        for name in [name for name in sys.modules if name.partition(".")[0] == "transformers"]:
            del sys.modules[name]


def _cache_exports_on_disk(list_exports: Any) -> Any:
    @functools.cache
    def listing(folder: Path) -> bytes:
        # Installing any release rewrites these files, so their mtimes invalidate the cache.
        stamps = [
            path.stat().st_mtime_ns
            for path in (folder.parent / "__init__.py", folder / "__init__.py")
        ]
        key = hashlib.sha256(repr((folder, stamps, sys.version, sorted(folder.iterdir()))).encode())
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "validate-model"
        entry = home / f"transformers-exports-{key.hexdigest()[:32]}"
        with contextlib.suppress(OSError):
            stored = entry.read_bytes()
            if stored[:32] == hashlib.sha256(stored[32:]).digest():
                return stored[32:]
        data = marshal.dumps(list_exports(folder))
        with contextlib.suppress(OSError):
            home.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=home, delete=False) as unfinished:
                unfinished.write(hashlib.sha256(data).digest() + data)
            Path(unfinished.name).replace(entry)
        return data

    def cached_list_exports(path: Any) -> Any:
        folder = Path(path).parent if Path(path).is_file() else Path(path)
        return marshal.loads(listing(folder)) if folder.name == "models" else list_exports(path)

    return cached_list_exports
