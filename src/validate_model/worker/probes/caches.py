"""What a traced cache costs, and which windows it keeps."""

from collections.abc import Iterator
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from ..compat import hooks
from ..protocol import CacheCost


def leaves(caches: Any) -> Iterator[Any]:
    for cache in caches:
        if hasattr(cache, "caches"):
            yield from leaves(cache.caches)
        elif cache is not None:
            yield cache


def window_of(cache: Any) -> int | None:
    size = getattr(cache, "max_size", None) or getattr(cache, "chunk_size", None)
    return size if isinstance(size, int) else None


def cost_of(cache: Any) -> CacheCost:
    keys = getattr(cache, "keys", None)
    if isinstance(keys, mx.array) and keys.ndim == 4 and keys.shape[2]:
        # Room is taken in steps, so divide by the room and not by the tokens in it.
        per_token = (keys.nbytes + cache.values.nbytes) // keys.shape[2]
        return CacheCost(per_token, 0, window_of(cache), keys.itemsize)
    held = [value for _, value in tree_flatten(vars(cache)) if isinstance(value, mx.array)]
    return CacheCost(0, sum(array.nbytes for array in held), None)


def watch_masks(caches: list[Any]) -> set[int]:
    """Return the windows in use, as a set that fills while the model asks for masks."""
    windows = {size for cache in leaves(caches) if (size := window_of(cache))}

    def note(settings: dict[str, Any]) -> None:
        if isinstance(settings.get("window_size"), int):
            windows.add(settings["window_size"])

    for cache in leaves(caches):
        if hasattr(cache, "make_mask"):
            hooks.watch_mask(cache, note)
    return windows
