"""Rotary position embedding settings: one model per kind, and an open fallback."""

from typing import Annotated, Any, Literal

from pydantic import Discriminator, Tag

from validate_model.schema.fields import AnyOf, Flag, Integer, Integers, Number, Numbers, Open, Text


class BaseRope(Open):
    rope_theta: Numbers = None
    partial_rotary_factor: Number = None
    mrope_section: Integers = None


class DefaultRope(BaseRope):
    rope_type: Literal["default"] = "default"


class MultimodalRope(BaseRope):
    rope_type: Literal["mrope"]


class ScaledRope(BaseRope):
    factor: Number = None


class LinearRope(ScaledRope):
    rope_type: Literal["linear"]


class DynamicRope(ScaledRope):
    rope_type: Literal["dynamic"]


class ProportionalRope(ScaledRope):
    rope_type: Literal["proportional"]


class ExtendedRope(ScaledRope):
    original_max_position_embeddings: Integer = None


class YarnRope(ExtendedRope):
    rope_type: Literal["yarn"]
    attention_factor: Number = None
    beta_fast: Number = None
    beta_slow: Number = None
    mscale: Number = None
    mscale_all_dim: Number = None
    truncate: Flag = None


class Llama3Rope(ExtendedRope):
    rope_type: Literal["llama3"]
    low_freq_factor: Number = None
    high_freq_factor: Number = None


class LongRope(ExtendedRope):
    rope_type: Literal["longrope"]
    attention_factor: Number = None
    long_factor: Numbers = None
    short_factor: Numbers = None
    long_mscale: Number = None
    short_mscale: Number = None


class OtherRope(BaseRope):
    rope_type: Text = None


KINDS = ("default", "mrope", "linear", "dynamic", "proportional", "yarn", "llama3", "longrope")


def _kind(value: Any) -> str:
    kind = value.get("rope_type") if isinstance(value, dict) else getattr(value, "rope_type", None)
    return f"<{kind}>" if kind in KINDS else "<other>"


def by_layer_type(value: Any) -> bool:
    return isinstance(value, dict) and any(
        isinstance(item, dict) for key, item in value.items() if key not in BaseRope.model_fields
    )


def _layout(value: Any) -> str:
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
    Discriminator(_kind),
    AnyOf(),
]
RopeParameters = Annotated[
    Annotated[Rope, Tag("<single>")] | Annotated[dict[str, Rope | None], Tag("<by-layer>")],
    Discriminator(_layout),
    AnyOf(),
]
