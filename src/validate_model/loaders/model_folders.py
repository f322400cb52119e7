"""Find the models in a folder that holds several, such as LM Studio's."""

import os
from pathlib import Path

from validate_model.loaders.targets import HubName
from validate_model.schema.snapshot import ADAPTER_CONFIG, CONFIG

# A folder that has any of these files counts as a model, even if it is broken or incomplete.
_OF_A_MODEL = (
    CONFIG,
    ADAPTER_CONFIG,
    "model_index.json",
    "modules.json",
    "tokenizer*",
    "*.safetensors",
    "*.gguf",
)
# The search depth. LM Studio uses models/publisher/model, and users may name the folder above.
_DEEPEST = 3


def models_in(target: str) -> list[str]:
    """Expand a folder of models into their paths. Return any other target as a one-item list."""
    folder = Path(os.path.expanduser(target))  # noqa: PTH111  (which leaves an unknown user as typed)
    is_local = target and not isinstance(target, HubName)
    if not (is_local and os.path.isdir(folder)) or _is_a_model(folder):  # noqa: PTH112
        return [target]
    found = _models_below(folder, _DEEPEST)
    return [str(Path(target, model.relative_to(folder))) for model in found] or [target]


def _is_a_model(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in _OF_A_MODEL)


def _models_below(folder: Path, depth: int) -> list[Path]:
    found = []
    for child in sorted(folder.glob("*/")):
        # A Hub cache has its own option, and its snapshots are not to be repaired in place.
        if child.name.startswith((".", "models--")) or "snapshots" in (child.name, folder.name):
            continue
        if _is_a_model(child):
            found.append(child)
        elif depth > 1:
            found += _models_below(child, depth - 1)
    return found
