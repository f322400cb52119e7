"""Read from another library's ``quantization_config`` which layers are quantized, and how.

This is for a config without weights, since a checkpoint's tensors show it directly. The config
names the layers as transformers does.
"""

import contextlib
import re
from fnmatch import fnmatchcase
from typing import Any

from ..protocol.towers import is_of_a_tower

_EXCLUDED_MODULE_KEYS = ("modules_to_not_convert", "ignore", "ignored_layers", "exclude_modules")
_TRANSFORMERS_PATH_PREFIXES = (
    "model.",
    "model.language_model.",
    "language_model.model.",
    "backbone.",
)
_FLOAT_MODE_BY_BITS_AND_GROUP = {(4, 16): "nvfp4", (4, 32): "mxfp4", (8, 32): "mxfp8"}


def packing_of(path: str, block: dict[str, Any], loaders: dict[str, Any]) -> dict[str, Any] | None:
    """Return a linear layer's quantization settings, or None if the layer is not quantized.

    ``loaders`` are the settings that the runtime's loader derives from the block.
    """
    names = _transformers_names_for(path)
    left_out = [entry for key in _EXCLUDED_MODULE_KEYS for entry in block.get(key) or ()]
    groups = [g for g in (block.get("config_groups") or {}).values() if isinstance(g, dict)]
    # Towers are never quantized, and `lm_head` only by a block that lists its targets.
    if is_of_a_tower(path) or ("lm_head" in path and not groups):
        return None
    if any(_entry_matches_any(entry, names) for entry in left_out):
        return None
    for group in groups:
        targets = group.get("targets") or ["Linear"]
        if any(target == "Linear" or _entry_matches_any(target, names) for target in targets):
            return _mlx_settings_for_group(group.get("weights") or {}) or loaders
    return None if groups else loaders


def _mlx_settings_for_group(weights: dict[str, Any]) -> dict[str, Any] | None:
    bits, group = weights.get("num_bits", 0), weights.get("group_size", 0)
    mode = (
        _FLOAT_MODE_BY_BITS_AND_GROUP.get((bits, group))
        if weights.get("type") == "float"
        else "affine"
    )
    if mode is None or (mode == "affine" and group not in (32, 64, 128)):
        return None
    return {"group_size": group, "bits": bits, "mode": mode}


def _transformers_names_for(path: str) -> list[str]:
    """List transformers' possible names for an MLX module path, in which experts are stacked."""
    name = re.sub(r"switch_(mlp|glu)", "experts.0", path)
    if tail := re.search(r"layers\.\d+.*|lm_head$", name):
        return [name, *(prefix + tail[0] for prefix in ("", *_TRANSFORMERS_PATH_PREFIXES))]
    return [name]


def _entry_matches_any(entry: Any, names: list[str]) -> bool:
    """Whether an entry, be it a pattern, a glob or part of a path, covers one of the names."""
    if not isinstance(entry, str):
        return False
    if entry.startswith("re:"):
        with contextlib.suppress(re.error):
            return any(re.match(entry[3:], name) for name in names)
        return False
    # A module's name also matches its submodules and its plural, so `shared_expert` matches
    # `shared_experts`.
    part = entry.strip(".")
    if "*" in part:
        return any(fnmatchcase(f".{name}.", f"*.{part}.*") for name in names)
    return any(f".{part}." in f".{name}." or f".{part}s." in f".{name}." for name in names)
