"""Compare the RoPE frequencies measured in the runtime with those that the config asks for."""

import math
from dataclasses import dataclass, replace
from typing import Any

from validate_model.schema.config import ModelConfig
from validate_model.schema.config_checks import head_width
from validate_model.schema.rope import BaseRope, DefaultRope, LongRope, ProportionalRope, YarnRope
from validate_model.schema.rotary import intended_rotation
from validate_model.worker.protocol import RopeUse, Rotation

# Rounding in float32 leaves a relative error of about 1e-6, well below this tolerance.
_RELATIVE_TOLERANCE = 1e-3
_VISIBLE_RADIANS = 0.1
# The config keys that scale the rotated values. An earlier key overrules a later one.
_AMPLITUDE_KEYS = ("short_mscale", "attention_factor", "mscale_all_dim", "mscale")


@dataclass(frozen=True)
class RopeDifference:
    """How the measured RoPE rotation differs from the one that the config specifies.

    ``limited`` is true if the difference is slight, or occurs only at some lengths.
    """

    key: str
    meant: str
    used: str
    limited: bool = False


def find_rope_difference(
    meant: ModelConfig, uses: tuple[RopeUse, ...], *, partial: bool
) -> RopeDifference | None:
    """Return the most serious difference between the measured RoPE and the config's, if any.

    ``partial`` says whether the architecture has a partial rotary factor.
    """
    found, seen = [], set()
    for use in uses:
        kind, rope = _rope_for_layer(meant, use.layer)
        if rope is not None and (key := (kind, use[1:])) not in seen:
            seen.add(key)
            if differs := _compare_rope_call(meant, rope, use, partial):
                place = f" in the `{kind}` layers" if kind else ""
                found.append(replace(differs, used=differs.used + place))
    return min(found, key=lambda differs: differs.limited, default=None)


def base_difference(
    meant: ModelConfig, settings: dict[str, Any], constants: frozenset[float]
) -> RopeDifference | None:
    """Check `rope_theta` against the traced constants, for a model without ``mx.fast.rope``."""
    theta, used = meant.rope_theta, settings.get("rope_theta")
    if not (isinstance(theta, int | float) and isinstance(used, int | float)):
        return None
    if used not in constants or theta in constants:
        return None
    return RopeDifference("rope_theta", f"base {theta:,.10g} is meant", f"uses {used:,.10g}")


def _rope_for_layer(meant: ModelConfig, layer: int | None) -> tuple[str | None, BaseRope | None]:
    rope = meant.rope_parameters
    if not isinstance(rope, dict):
        return None, rope
    kinds = meant.layer_types or []
    kind = kinds[layer] if layer is not None and layer < len(kinds) else None
    return kind, rope.get(kind or "")


def _rotations_match(one: Rotation, other: Rotation) -> bool:
    pairs = [*zip(one.frequencies, other.frequencies, strict=True)]
    if one.amplitude is not None and other.amplitude is not None:
        pairs.append((one.amplitude, other.amplitude))
    return all(math.isclose(a, b, rel_tol=_RELATIVE_TOLERANCE, abs_tol=1e-30) for a, b in pairs)


def _compare_rope_call(
    meant: ModelConfig, rope: BaseRope, use: RopeUse, partial: bool
) -> RopeDifference | None:
    width = 2 * len(use.near.frequencies)
    if isinstance(rope, ProportionalRope) and _rotates_partial_slice_correctly(rope, use.near):
        return None
    if partial and not isinstance(rope, ProportionalRope) and (head := head_width(meant)):
        share = rope.partial_rotary_factor or 1
        widths = [int(whole * share) for whole in (head, use.width)]
        if (
            use.width >= head
            and width != meant.qk_rope_head_dim
            and width not in {n + n % 2 for n in widths}
        ):
            message = (
                f"a partial rotary factor of {share:g} is meant, rotating {widths[1]} of each "
                f"head's {use.width} values"
            )
            return RopeDifference("partial_rotary_factor", message, f"rotates {width}")
    stated = meant.max_position_embeddings
    context = stated if isinstance(stated, int | float) else 2048
    near = intended_rotation(rope, width, 1, context)
    far = intended_rotation(rope, width, use.far_position + 1, context)
    if near is None or far is None:
        return None
    if not _rotations_match(near, use.near):
        return _describe_difference(rope, use.near, near, far, context)
    if use.far is not None and not _rotations_match(far, use.far):
        start = getattr(rope, "original_max_position_embeddings", None) or context
        message = f"`{_rope_type(rope)}` scaling is meant past position {start:,.0f}"
        how = "does not apply it" if _rotations_match(use.near, use.far) else "scales otherwise"
        return RopeDifference("rope_type", message, how, limited=True)
    return None


def _rotates_partial_slice_correctly(rope: ProportionalRope, used: Rotation) -> bool:
    """Whether the runtime slices off the dimensions that should rotate, and rotates them right."""
    pairs = len(used.frequencies)
    whole = intended_rotation(rope, round(2 * pairs / (rope.partial_rotary_factor or 1)), 1, 1)
    return whole is not None and _rotations_match(
        whole._replace(frequencies=whole.frequencies[:pairs]), used
    )


def _rope_type(rope: BaseRope) -> str:
    return str(getattr(rope, "rope_type", "default"))


def _unscaled_rope_base(rotation: Rotation) -> float | None:
    """Recover `rope_theta` from measured frequencies; None unless they are unscaled RoPE's."""
    first, *_, last = rotation.frequencies * 2
    pairs = len(rotation.frequencies)
    if pairs < 2 or not math.isclose(first, 1) or not 0 < last < 1:
        return None
    base = math.pow(last, -pairs / (pairs - 1))
    plain = intended_rotation(DefaultRope(rope_theta=base), 2 * pairs, 1, 1)
    return float(f"{base:.6g}") if plain and _rotations_match(plain, rotation) else None


def _describe_difference(
    rope: BaseRope, used: Rotation, near: Rotation, far: Rotation, context: float
) -> RopeDifference:
    width = 2 * len(used.frequencies)
    gap = max(abs(a - b) for a, b in zip(used.frequencies, near.frequencies, strict=True))
    onset = (
        "attention differs from position "
        f"{math.ceil(_VISIBLE_RADIANS / gap) if gap > 1e-12 else 1:,} on"
    )
    if isinstance(rope, LongRope) and _rotations_match(far, used):
        start = rope.original_max_position_embeddings or context
        meant = f"it is meant for positions up to {start:,.0f}"
        return RopeDifference("short_factor", meant, "uses `long_factor` there too", limited=True)
    if isinstance(rope, YarnRope) and rope.truncate is False:
        rounded = intended_rotation(rope.model_copy(update={"truncate": True}), width, 1, context)
        if rounded and _rotations_match(rounded, used):
            how = f"rounds yarn's ramp all the same; {onset}"
            return RopeDifference("truncate", "false is meant", how, limited=True)
    base, theta = _unscaled_rope_base(used), rope.rope_theta
    scaled = _unscaled_rope_base(near) is None
    if (
        base
        and isinstance(theta, int | float)
        and not math.isclose(base, theta, rel_tol=_RELATIVE_TOLERANCE)
    ):
        also = (f" with `{_rope_type(rope)}` scaling", " unscaled") if scaled else ("", "")
        meant = f"base {theta:,.10g}{also[0]} is meant"
        return RopeDifference("rope_theta", meant, f"uses {base:,.10g}{also[1]}; {onset}")
    factor = f" by {value:g}" if (value := getattr(rope, "factor", None)) else ""
    if base:
        meant = f"`{_rope_type(rope)}` scaling{factor} is meant"
        return RopeDifference("rope_type", meant, f"applies none; {onset}")
    if _rotations_match(near._replace(amplitude=None), used):
        meant = f"rotated values are meant to be multiplied by {near.amplitude:.4g}"
        stated = (key for key in _AMPLITUDE_KEYS if getattr(rope, key, None))
        how = f"uses {used.amplitude:.4g}, at every position"
        return RopeDifference(next(stated, "rope_type"), meant, how)
    meant = (
        f"`{_rope_type(rope)}` rope{factor} with base {theta:,.10g} is meant, whose slowest "
        f"pair turns {near.frequencies[-1]:.3g} rad a token"
    )
    how = f"turns it {used.frequencies[-1]:.3g}; {onset}"
    return RopeDifference("rope_type" if scaled else "rope_theta", meant, how)
