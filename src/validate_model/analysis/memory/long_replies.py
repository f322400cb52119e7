"""Predict the token at which a long reply crashes because the caches leak Metal buffers.

The leak is measured on a tiny copy of the model, and scaled up to the real one.
"""

from collections import Counter

from validate_model.analysis.uses import UseOutcome
from validate_model.worker.protocol import LazyLoad
from validate_model.worker.protocol.cache_trials import CacheGrowth

# Metal's default limit on the number of buffers in a process, as `mx.device_info()` reports it.
_MAX_BUFFERS = 499_000


def long_reply_outcome(
    growth: tuple[CacheGrowth, ...], model: LazyLoad, reach: int | None
) -> UseOutcome:
    """Judge whether a reply of ``reach`` tokens (None: unlimited) stays within the buffer limit."""
    rates: dict[str, list[int]] = {}
    for kind, rate in growth:
        rates.setdefault(kind.removeprefix("Batch"), []).append(rate)
    real, leaked = Counter(cache.kind for cache in model.caches), 0
    for kind, each in rates.items():
        leaking = [rate for rate in each if rate > 0]
        # The cache that the model builds its mask from is evaluated, and so does not leak. The
        # number of such caches does not grow with the number of layers.
        count = real.get(kind, len(each)) - (len(each) - len(leaking))
        leaked += max(leaking, default=0) * max(count, 0)
    if not leaked:
        return UseOutcome("works")
    tokens = (_MAX_BUFFERS - len(model.float_types) - len(model.quantized)) // leaked
    if reach is not None and tokens >= reach:
        return UseOutcome("works")
    return UseOutcome(
        "crashes",
        f"after about {tokens:,} tokens of one reply, the server runs out of Metal's buffers: its "
        f"caches keep {leaked} more of them with each token",
        # Other requests and the prompt hold some buffers too.
        f"Keep `max_tokens` under {tokens * 9 // 1000 * 100:,}, "
        "or generate without the server's batching.",
    )
