"""Format lists of names, tensors and config settings briefly, for messages."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from validate_model.schema.problems import KeyPath, dotted, show_value

_NUMBER_IN_TENSOR_NAME = re.compile(r"(?<=\.)\d+(?=\.|$)")


def quote_names(items: Iterable[str], most: int = 4) -> str:
    """Join names in backticks, as "`a`, `b` and 3 more"."""
    names = [f"`{item}`" for item in dict.fromkeys(items)]
    if len(names) > most:
        return f"{', '.join(names[:most])} and {len(names) - most:,} more"
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def settings_text(changes: Mapping[KeyPath, Any], limit: int = 200) -> str:
    """Format config edits as JSON members, each with the section that it belongs in."""
    return ", ".join(
        f'"{path[-1]}": {show_value(value, limit)}'
        + (f" in `{dotted(path[:-1])}`" if path[1:] else "")
        for path, value in changes.items()
    )


def pattern_of(name: str) -> str:
    """Replace the layer and expert numbers in a tensor's name with ``*``."""
    return _NUMBER_IN_TENSOR_NAME.sub("*", name)


def tensors_named(names: Iterable[str]) -> str:
    """Describe tensors briefly: a few by name, many as "`k_proj` in 126 layers"."""
    names = list(dict.fromkeys(names))
    if len(names) <= 2:
        return quote_names(names)
    layers = {match.group() for name in names if (match := _NUMBER_IN_TENSOR_NAME.search(name))}
    parts = [_short_tensor_name(name) for name in names]
    if len(layers) == 1:
        return f"{quote_names(parts)} in layer {layers.pop()}"
    return quote_names(parts) + (f" in {len(layers):,} layers" if layers else "")


def _short_tensor_name(name: str) -> str:
    parts = [part for part in name.split(".") if not part.isdigit()]
    return parts[-2] if parts[-1:] == ["weight"] and len(parts) > 1 else ".".join(parts[-2:])
