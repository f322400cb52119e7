"""Inspect and edit the runtimes' KV caches: their memory use, sliding windows and arrays."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten, tree_map

from ..protocol import CacheCost
from . import hooks


def leaves(caches: Any) -> Iterator[Any]:
    """Yield each single cache, also those inside a ``CacheList``."""
    for cache in caches:
        if hasattr(cache, "caches"):
            yield from leaves(cache.caches)
        elif cache is not None:
            yield cache


def window_of(cache: Any) -> int | None:
    """The maximum number of tokens that a cache keeps; None if it is unbounded."""
    size = getattr(cache, "max_size", None) or getattr(cache, "chunk_size", None)
    return size if isinstance(size, int) else None


def cost_of(cache: Any) -> CacheCost:
    """Measure a filled cache: its bytes per token, or its total bytes if its size is fixed."""
    keys = getattr(cache, "keys", None)
    if isinstance(keys, mx.array) and keys.ndim == 4 and keys.shape[2]:
        # The cache is allocated in steps, so divide by its capacity, not by its token count.
        per_token = (keys.nbytes + cache.values.nbytes) // keys.shape[2]
        return CacheCost(per_token, 0, window_of(cache), keys.itemsize, type(cache).__name__)
    held = [value for _, value in tree_flatten(vars(cache)) if isinstance(value, mx.array)]
    return CacheCost(0, sum(array.nbytes for array in held), None, kind=type(cache).__name__)


def watch_masks(caches: list[Any]) -> set[int]:
    """Return the set of sliding window sizes, which is updated as the model creates masks."""
    windows = {size for cache in leaves(caches) if (size := window_of(cache))}

    def note(settings: dict[str, Any]) -> None:
        if isinstance(settings.get("window_size"), int):
            windows.add(settings["window_size"])

    for cache in leaves(caches):
        if hasattr(cache, "make_mask"):
            hooks.watch_mask(cache, note)
    return windows


def is_plain(cache: Any) -> bool:
    """Whether a cache holds only keys and values, or only a state of fixed size."""
    if type(cache).__name__ in ("ArraysCache", "MambaCache"):
        return True
    held = [name for name, value in vars(cache).items() if isinstance(value, mx.array)]
    is_usual = type(cache).__name__ in ("KVCache", "RotatingKVCache", "ConcatenateKVCache")
    return is_usual and set(held) <= {"keys", "values"}


def fill_like(cache: Any, seen: Any, counts: list[int]) -> None:
    """Fill an empty cache with zeros shaped like ``seen``, in chunks of ``counts`` tokens.

    ``seen`` is a cache that the model has really used. Both must pass ``is_plain``.
    """
    if not hasattr(cache, "keys"):
        vars(cache).update(copy.deepcopy(vars(seen)))
    elif seen.keys is not None:
        for count in counts:
            shaped = ((a, (*a.shape[:2], count, a.shape[3])) for a in (seen.keys, seen.values))
            cache.update_and_fetch(*(mx.zeros(shape, array.dtype) for array, shape in shaped))


def arrays_of(caches: Any) -> list[mx.array]:
    """Every array that a model's caches hold."""
    values = (value for cache in leaves(caches) for _, value in tree_flatten(vars(cache)))
    return [value for value in values if isinstance(value, mx.array)]


def replace_arrays(caches: Any, arrays: Sequence[mx.array]) -> None:
    """Replace the caches' arrays, in the order in which ``arrays_of`` lists them."""
    given = iter(arrays)
    for cache in leaves(caches):
        vars(cache).update(
            tree_map(
                lambda value: next(given) if isinstance(value, mx.array) else value, vars(cache)
            )
        )


def caches_within(holder: Any, depth: int = 4) -> Iterator[Any]:
    """Search a batch generator's attributes for KV caches, whose location varies by release."""
    if type(holder).__name__.endswith(("Cache", "CacheList")):
        yield from leaves([holder])
    elif depth and not isinstance(holder, dict):  # a model is a dict
        inside = holder if isinstance(holder, list) else getattr(holder, "__dict__", {}).values()
        for value in inside:
            yield from caches_within(value, depth - 1)


def forget_values(caches: Any) -> None:
    """Replace the caches' lazy state with zeros to avoid computing it. Keep offsets and padding."""

    def zeroed(value: Any) -> Any:
        is_state = isinstance(value, mx.array) and value.ndim > 2
        return mx.broadcast_to(mx.array(0, value.dtype), value.shape) if is_state else value

    for cache in leaves(caches):
        held = {k: v for k, v in vars(cache).items() if isinstance(v, mx.array | list | tuple)}
        vars(cache).update(tree_map(zeroed, held))
