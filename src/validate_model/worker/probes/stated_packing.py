"""Read from another library's ``quantization_config`` which layers are packed, and how.

With a checkpoint, its tensors tell. A lone config has only these words, which name the layers as
transformers does.
"""

import contextlib
import re
from fnmatch import fnmatchcase
from typing import Any

from ..protocol.towers import is_of_a_tower

_LEFT_OUT = ("modules_to_not_convert", "ignore", "ignored_layers", "exclude_modules")
_PREFIXES = ("model.", "model.language_model.", "language_model.model.", "backbone.")
_FLOAT_MODES = {(4, 16): "nvfp4", (4, 32): "mxfp4", (8, 32): "mxfp8"}


def packing_of(path: str, block: dict[str, Any], loaders: dict[str, Any]) -> dict[str, Any] | None:
    """The settings of one linear layer, or None if it is not packed.

    ``loaders`` are the settings that the runtime's loader derives from the block.
    """
    names = _spellings(path)
    left_out = [entry for key in _LEFT_OUT for entry in block.get(key) or ()]
    groups = [g for g in (block.get("config_groups") or {}).values() if isinstance(g, dict)]
    # Only a block that lists its targets quantizes the head.
    if is_of_a_tower(path) or ("lm_head" in path and not groups):
        return None
    if any(_names_one_of(entry, names) for entry in left_out):
        return None
    for group in groups:
        targets = group.get("targets") or ["Linear"]
        if any(target == "Linear" or _names_one_of(target, names) for target in targets):
            return _settings_of(group.get("weights") or {}) or loaders
    return None if groups else loaders


def _settings_of(weights: dict[str, Any]) -> dict[str, Any] | None:
    bits, group = weights.get("num_bits", 0), weights.get("group_size", 0)
    mode = _FLOAT_MODES.get((bits, group)) if weights.get("type") == "float" else "affine"
    if mode is None or (mode == "affine" and group not in (32, 64, 128)):
        return None
    return {"group_size": group, "bits": bits, "mode": mode}


def _spellings(path: str) -> list[str]:
    """The names that transformers may have for a module of MLX's, which stacks the experts."""
    name = re.sub(r"switch_(mlp|glu)", "experts.0", path)
    if tail := re.search(r"layers\.\d+.*|lm_head$", name):
        return [name, *(prefix + tail[0] for prefix in ("", *_PREFIXES))]
    return [name]


def _names_one_of(entry: Any, names: list[str]) -> bool:
    """Whether an entry, be it a pattern, a glob or part of a path, covers one of the names."""
    if not isinstance(entry, str):
        return False
    if entry.startswith("re:"):
        with contextlib.suppress(re.error):
            return any(re.match(entry[3:], name) for name in names)
        return False
    # A name covers what lies inside it, and `shared_expert` covers `shared_experts`.
    part = entry.strip(".")
    if "*" in part:
        return any(fnmatchcase(f".{name}.", f"*.{part}.*") for name in names)
    return any(f".{part}." in f".{name}." or f".{part}s." in f".{name}." for name in names)
