"""The bytes that a model's weights and caches take, which are a floor under its peak."""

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
    """What serving adds: ``quantized`` marks the caches that ``--kv-bits`` shrinks."""

    quantized: tuple[bool, ...]
    draft: LoadResult | None


def bits_per_weight(built: LazyLoad) -> float:
    """A model's bits for each weight, scales and biases included, as mlx-lm prints it."""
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
    """Count the weights and the cache. ``quantization`` applies from the token ``start``."""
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
    """The most tokens that a model was trained or scaled for; None if its config sets no bound."""
    text = parsed.config and parsed.config.text
    if not text or not isinstance(stated := text.max_position_embeddings, int | float):
        return None
    reach = [stated]
    for _, rope in text._ropes():
        # The other kinds come with a `max_position_embeddings` that is scaled already.
        if isinstance(rope, YarnRope | DynamicRope) and rope.factor:
            trained = getattr(rope, "original_max_position_embeddings", None) or stated
            reach.append(trained * rope.factor)
    return round(max(reach)) if 0 < max(reach) < math.inf else None
