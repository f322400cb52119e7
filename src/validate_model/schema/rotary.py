"""Compute the RoPE frequencies of each `rope_type`, as transformers 5.27 defines them."""

import math

from validate_model.schema.rope import (
    BaseRope,
    DynamicRope,
    LinearRope,
    Llama3Rope,
    LongRope,
    OtherRope,
    ProportionalRope,
    YarnRope,
)
from validate_model.worker.protocol import Rotation


def intended_rotation(rope: BaseRope, width: int, length: int, context: float) -> Rotation | None:
    """Compute the RoPE frequencies and amplitude that a config's settings stand for.

    ``width`` is the number of rotated dimensions, and ``length`` the sequence's length. Returns
    None for an unknown `rope_type` or for invalid settings.
    """
    if isinstance(rope, OtherRope) or not isinstance(rope.rope_theta, int | float):
        return None
    try:
        return _rotation_for_rope_type(rope, rope.rope_theta, width, length, context)
    except (ArithmeticError, TypeError, ValueError):
        # The config checks report invalid rope settings, so they are not reported here.
        return None


def _unscaled_frequencies(base: float, width: int) -> list[float]:
    return [math.pow(base, -index / width) for index in range(0, width, 2)]


def _rotation_for_rope_type(
    rope: BaseRope, base: float, width: int, length: int, context: float
) -> Rotation:
    plain = _unscaled_frequencies(base, width)
    factor = getattr(rope, "factor", None) or 1.0
    trained = getattr(rope, "original_max_position_embeddings", None) or context
    if isinstance(rope, LinearRope):
        return Rotation(tuple(f / factor for f in plain))
    if isinstance(rope, ProportionalRope):
        turning = int((rope.partial_rotary_factor or 1) * width // 2)
        return Rotation(tuple(f / factor if i < turning else 0.0 for i, f in enumerate(plain)))
    if isinstance(rope, DynamicRope):
        # Hunyuan gives a fixed `alpha` in place of a factor that grows with the sequence's length.
        stretch = getattr(rope, "alpha", None) or 1 + factor * max(length / context - 1, 0)
        return Rotation(
            tuple(_unscaled_frequencies(base * math.pow(stretch, width / (width - 2)), width))
        )
    if isinstance(rope, Llama3Rope):
        low, high = rope.low_freq_factor or 1.0, rope.high_freq_factor or 4.0
        turns = [trained * f / math.tau for f in plain]
        kept = [
            float(t > low) if high == low else _clamp_to_unit_interval((t - low) / (high - low))
            for t in turns
        ]
        return Rotation(_interpolate_frequencies(plain, kept, factor))
    if isinstance(rope, YarnRope):
        return _yarn_rotation(rope, base, plain, rope.factor or context / trained, trained)
    if isinstance(rope, LongRope):
        return _longrope_rotation(
            rope, plain, rope.factor or context / trained, trained, length > trained
        )
    return Rotation(tuple(plain))


def _clamp_to_unit_interval(value: float) -> float:
    return min(max(value, 0.0), 1.0)


def _interpolate_frequencies(
    plain: list[float], kept: list[float], factor: float
) -> tuple[float, ...]:
    return tuple(f * (share + (1 - share) / factor) for f, share in zip(plain, kept, strict=True))


def _yarn_rotation(
    rope: YarnRope, base: float, plain: list[float], factor: float, trained: float
) -> Rotation:
    def pair_turning(times: float) -> float:
        """The index of the frequency pair that rotates ``times`` times over the trained context."""
        return len(plain) * math.log(trained / (times * math.tau), base)

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first, last = pair_turning(rope.beta_fast or 32), pair_turning(rope.beta_slow or 1)
    if rope.truncate is not False:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(plain) - 1)
    kept = [
        1 - _clamp_to_unit_interval((pair - first) / ((last - first) or 0.001))
        for pair in range(len(plain))
    ]
    amplitude = gain(1)
    if rope.mscale and rope.mscale_all_dim:
        amplitude = gain(rope.mscale) / gain(rope.mscale_all_dim)
    return Rotation(
        _interpolate_frequencies(plain, kept, factor), rope.attention_factor or amplitude
    )


def _longrope_rotation(
    rope: LongRope, plain: list[float], factor: float, trained: float, far: bool
) -> Rotation:
    divisors = (rope.long_factor if far else rope.short_factor) or 1.0
    if not isinstance(divisors, list):
        divisors = [divisors] * len(plain)
    stated = (rope.long_mscale if far else rope.short_mscale) or rope.attention_factor
    amplitude = stated or math.sqrt(1 + math.log(max(factor, 1), trained))
    return Rotation(tuple(f / d for f, d in zip(plain, divisors, strict=True)), amplitude)
