"""Find which architectures the installed runtimes support, without importing them.

Each runtime maps ``model_type`` through ``MODEL_REMAPPING`` in the nearest ``utils.py``, and
imports the module of that name from a folder of architectures, called a registry here.
"""

import ast
import functools
import re
from importlib.util import find_spec
from pathlib import Path

_REMAPPING = re.compile(r"^MODEL_REMAPPING = (\{.*?\})$", re.MULTILINE | re.DOTALL)


def registry_has(registry: str, model_type: str) -> bool:
    """Whether a folder of architectures, such as ``mlx_audio/tts/models``, has a type."""
    package, _, inside = registry.partition("/")
    if (home := _package_folder(package)) is None or not model_type.replace(
        "-", "_"
    ).isidentifier():
        return False

    def has_module(name: str) -> bool:
        module = home / inside / name.replace("-", "_")
        return module.with_suffix(".py").is_file() or (module / "__init__.py").is_file()

    return has_module(model_type) or has_module(_remapping(home / inside).get(model_type, "-"))


def runtime_has(runtime: str, model_type: str) -> bool:
    """Whether any of an installed runtime's registries has a type."""
    if (home := _package_folder(runtime.replace("-", "_"))) is None:
        return False
    # mlx-audio's `lm` holds the backbones of its other models, which it does not load alone.
    folders = [home / "models", *home.glob("*/models"), home / "speculative" / "drafters"]
    registries = (str(f.relative_to(home.parent)) for f in folders if f.parent.name != "lm")
    return any(registry_has(registry, model_type) for registry in registries)


@functools.cache
def _package_folder(package: str) -> Path | None:
    spec = find_spec(package)
    return Path(spec.origin).parent if spec and spec.origin else None


@functools.cache
def _remapping(folder: Path) -> dict[str, str]:
    source = next(filter(Path.is_file, (p / "utils.py" for p in folder.parents[:2])), None)
    found = _REMAPPING.search(source.read_text("utf-8")) if source else None
    try:
        return dict(ast.literal_eval(found[1])) if found else {}
    except (ValueError, SyntaxError):  # a later release may compute it; its modules still count
        return {}
