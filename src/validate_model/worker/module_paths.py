"""Tell from its path how deep in a layer a module lies, in MLX and in torch alike."""

import re


def is_kept(path: str, deepest: int | None) -> bool:
    """Whether a module lies at most ``deepest`` levels inside its layer."""
    inside = re.split(r"\.\d+(?=\.|$)", path, maxsplit=1)[1:]
    return deepest is None or not inside or inside[0].count(".") <= deepest
