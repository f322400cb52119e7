"""Count the bytes of a model's weights and KV caches, a lower bound on its peak memory."""

import itertools
import math
from collections import Counter
from dataclasses import dataclass

from validate_model.analysis.diagnosis.causes import LoadResult
from validate_model.schema.config_reading import ParsedConfig
from validate_model.schema.rope import DynamicRope, YarnRope
from validate_model.worker.protocol import CacheCost, LazyLoad

DEFAULT_CONTEXT = 4096
ONLY_WEIGHTS_AND_CACHE = (
    "only the weights and the cache were counted, which cannot show that it fits"
)


@dataclass(frozen=True)
class Footprint:
    """A model that was built on its stored tensors, and so has a known size."""

    attempt: LazyLoad


@dataclass(frozen=True)
class ServingCosts:
    """The memory costs of serving options: a ``draft`` model, and KV cache quantization.

    ``quantized`` says, for each of the model's caches, whether ``--kv-bits`` shrinks it.
    """

    quantized: tuple[bool, ...]
    draft: LoadResult | None


def bits_per_weight(built: LazyLoad) -> float:
    """The model's bits per weight, including scales and biases, as mlx-lm prints it."""
    return round(built.weight_bytes * 8 / built.weight_count, 3)


def usual_bits(built: LazyLoad) -> int | None:
    """The bits that most of a model's quantized weights have; None if it has none."""
    counts = sum(map(Counter, built.packed.values()), Counter[int]())
    return counts.most_common(1)[0][0] if counts else None


def weight_and_cache_bytes(
    footprint: Footprint,
    costs: ServingCosts | None,
    tokens: int,
    quantization: tuple[int, int],
    start: int,
) -> tuple[int, int]:
    """Return the bytes of the weights, and of the KV cache for ``tokens`` tokens.

    The cache's ``quantization`` (group size, bits) applies from token ``start`` on.
    """
    built = footprint.attempt
    weights, cache = built.weight_bytes, 0
    for cost, quantized in itertools.zip_longest(built.caches, costs.quantized if costs else ()):
        cache += _cache_bytes(cost, tokens, quantization if quantized else None, start)
    if costs and costs.draft:
        weights += costs.draft.attempt.weight_bytes
        cache += sum(_cache_bytes(cost, tokens, None, start) for cost in costs.draft.attempt.caches)
    return weights, cache


def _cache_bytes(
    cost: CacheCost, tokens: int, quantization: tuple[int, int] | None, start: int
) -> int:
    held = min(tokens, cost.window or tokens)
    if quantization is None or not cost.value_bytes:
        return cost.fixed + cost.per_token * held
    group_size, bits = quantization
    share = bits / 8 / cost.value_bytes + 2 / group_size  # each group has a scale and a bias
    return math.ceil(cost.per_token * max(min(held, start), held * share))


def positions(parsed: ParsedConfig) -> int | None:
    """The maximum context that a model was trained or rope-scaled for; None if not configured."""
    text = parsed.config and parsed.config.text
    if not text or not isinstance(stated := text.max_position_embeddings, int | float):
        return None
    reach = [stated]
    for _, rope in text._ropes():
        # For the other rope types, `max_position_embeddings` already includes the scaling.
        if isinstance(rope, YarnRope | DynamicRope) and rope.factor:
            trained = getattr(rope, "original_max_position_embeddings", None) or stated
            reach.append(trained * rope.factor)
    return round(max(reach)) if 0 < max(reach) < math.inf else None
