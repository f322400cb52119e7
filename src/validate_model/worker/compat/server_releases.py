"""Handle private APIs and release differences in the mlx-lm and mlx-vlm servers."""

import inspect
from typing import Any


def unbatched(server: Any, cache: list[Any]) -> list[str]:
    """List the cache classes that lack ``merge``, which prevents batching from mlx-lm 0.30.7 on."""
    if '"merge"' not in inspect.getsource(server):
        return []
    return [type(entry).__name__ for entry in cache if not hasattr(entry, "merge")]


def next_tokens(generator: Any) -> list[Any]:
    """Advance a batch generator by one step, and return only the new tokens, on any release."""
    responses = generator.next()
    # From mlx-lm 0.31.2 on, `next` returns (prompt progress, new tokens).
    return list(responses[1] if isinstance(responses, tuple) else responses)


def vlm_can_trim(cache: list[Any], kept: int) -> bool:
    """Whether mlx-vlm would trim a stored prompt cache to its first ``kept`` tokens."""
    from mlx_vlm.generate.dispatch import _prefix_cache_trim_amount

    return _prefix_cache_trim_amount(cache, kept) is not None
