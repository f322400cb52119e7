"""Rotary position embedding settings: one model per kind, and an open fallback."""

from typing import Annotated, Any, Literal

from pydantic import Discriminator, Tag

from validate_model.schema.fields import (
    AnyOf,
    Flag,
    Integer,
    Integers,
    Number,
    Numbers,
    OpenModel,
    Text,
)


class BaseRope(OpenModel):
    """The settings that every kind of rope has."""

    rope_theta: Numbers = None
    partial_rotary_factor: Number = None
    mrope_section: Integers = None


class DefaultRope(BaseRope):
    """Rope with no scaling."""

    rope_type: Literal["default"] = "default"


class MultimodalRope(BaseRope):
    """Qwen-VL's rope, with sections for time, height and width."""

    rope_type: Literal["mrope"]


class ScaledRope(BaseRope):
    """The kinds of rope that have a ``factor``."""

    factor: Number = None


class LinearRope(ScaledRope):
    """Rope whose positions are divided by the factor."""

    rope_type: Literal["linear"]


class DynamicRope(ScaledRope):
    """Rope whose base grows with the sequence's length (dynamic NTK)."""

    rope_type: Literal["dynamic"]


class ProportionalRope(ScaledRope):
    """Rope that rotates only the fastest pairs of a head."""

    rope_type: Literal["proportional"]


class ExtendedRope(ScaledRope):
    """The kinds of rope that extend a shorter trained context."""

    original_max_position_embeddings: Integer = None


class YarnRope(ExtendedRope):
    """Rope with YaRN scaling."""

    rope_type: Literal["yarn"]
    attention_factor: Number = None
    beta_fast: Number = None
    beta_slow: Number = None
    mscale: Number = None
    mscale_all_dim: Number = None
    truncate: Flag = None


class Llama3Rope(ExtendedRope):
    """Rope with Llama 3's scaling by frequency band."""

    rope_type: Literal["llama3"]
    low_freq_factor: Number = None
    high_freq_factor: Number = None


class LongRope(ExtendedRope):
    """Phi-3's rope, with a factor for each pair in short and in long sequences."""

    rope_type: Literal["longrope"]
    attention_factor: Number = None
    long_factor: Numbers = None
    short_factor: Numbers = None
    long_mscale: Number = None
    short_mscale: Number = None


class OtherRope(BaseRope):
    """RoPE with a `rope_type` that validate-model does not know."""

    rope_type: Text = None


KINDS = ("default", "mrope", "linear", "dynamic", "proportional", "yarn", "llama3", "longrope")


def _rope_type_union_tag(value: Any) -> str:
    kind = value.get("rope_type") if isinstance(value, dict) else getattr(value, "rope_type", None)
    return f"<{kind}>" if kind in KINDS else "<other>"


def by_layer_type(value: Any) -> bool:
    """Whether a rope block has separate settings for each type of layer."""
    return isinstance(value, dict) and any(
        isinstance(item, dict) for key, item in value.items() if key not in BaseRope.model_fields
    )


def _rope_layout_union_tag(value: Any) -> str:
    nested = isinstance(value, dict) and any(isinstance(v, BaseRope) for v in value.values())
    return "<by-layer>" if nested or by_layer_type(value) else "<single>"


# Tags are bracketed so that they can be told from keys in an error's location.
Rope = Annotated[
    Annotated[DefaultRope, Tag("<default>")]
    | Annotated[MultimodalRope, Tag("<mrope>")]
    | Annotated[LinearRope, Tag("<linear>")]
    | Annotated[DynamicRope, Tag("<dynamic>")]
    | Annotated[ProportionalRope, Tag("<proportional>")]
    | Annotated[YarnRope, Tag("<yarn>")]
    | Annotated[Llama3Rope, Tag("<llama3>")]
    | Annotated[LongRope, Tag("<longrope>")]
    | Annotated[OtherRope, Tag("<other>")],
    Discriminator(_rope_type_union_tag),
    AnyOf(),
]
RopeParameters = Annotated[
    Annotated[Rope, Tag("<single>")] | Annotated[dict[str, Rope | None], Tag("<by-layer>")],
    Discriminator(_rope_layout_union_tag),
    AnyOf(),
]
