"""How the servers of mlx-lm's and mlx-vlm's releases differ, and what they keep to themselves."""

import inspect
from typing import Any


def unbatched(server: Any, cache: list[Any]) -> list[str]:
    """Name the kinds of cache that keep the server from batching, as from 0.30.7."""
    if '"merge"' not in inspect.getsource(server):
        return []
    return [type(entry).__name__ for entry in cache if not hasattr(entry, "merge")]


def next_tokens(generator: Any) -> list[Any]:
    """Take a batch one step, and return only its new tokens, on any release."""
    responses = generator.next()
    # From 0.31.2 on, the progress of the prompts comes first.
    return list(responses[1] if isinstance(responses, tuple) else responses)


def vlm_can_trim(cache: list[Any], kept: int) -> bool:
    """Whether mlx-vlm would trim a stored cache back to so many tokens."""
    from mlx_vlm.generate.dispatch import _prefix_cache_trim_amount

    return _prefix_cache_trim_amount(cache, kept) is not None
