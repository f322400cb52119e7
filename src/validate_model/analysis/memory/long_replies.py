"""Scale a twin's leak of Metal buffers up to the real model, and find the token where it dies."""

from collections import Counter

from validate_model.analysis.uses import UseOutcome
from validate_model.worker.protocol import CacheGrowth, LazyLoad

# Metal's default limit on the buffers of one process, as `mx.device_info()` reports it.
_MOST_BUFFERS = 499_000


def long_reply_outcome(
    growth: tuple[CacheGrowth, ...], model: LazyLoad, reach: int | None
) -> UseOutcome:
    """Judge whether a reply of ``reach`` tokens gets through; None stands for any length."""
    rates: dict[str, list[int]] = {}
    for kind, rate in growth:
        rates.setdefault(kind.removeprefix("Batch"), []).append(rate)
    real, leaked = Counter(cache.kind for cache in model.caches), 0
    for kind, each in rates.items():
        leaking = [rate for rate in each if rate > 0]
        # The cache from which the model makes its mask is evaluated, however many layers there are.
        count = real.get(kind, len(each)) - (len(each) - len(leaking))
        leaked += max(leaking, default=0) * max(count, 0)
    if not leaked:
        return UseOutcome("works")
    tokens = (_MOST_BUFFERS - len(model.float_types) - len(model.quantized)) // leaked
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
