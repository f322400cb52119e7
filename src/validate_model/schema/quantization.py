"""Models of MLX's ``quantization`` block, and of other libraries' ``quantization_config``."""

from typing import Annotated, Any, Literal

from pydantic import Discriminator, Tag

from validate_model.schema.fields import AnyOf, Flag, Integer, Integers, Number, OpenModel, Text


class MlxQuantization(OpenModel):
    """MLX's own ``quantization`` block.

    Every key besides these three is a layer's path, with a flag or settings of its own.
    """

    group_size: Integer = None
    bits: Integer = None
    mode: Text = None

    @property
    def overrides(self) -> dict[str, bool | dict[str, Any]]:
        extras = self.model_extra or {}
        return {path: value for path, value in extras.items() if isinstance(value, bool | dict)}


class BitsAndBytes(OpenModel):
    """The ``quantization_config`` of bitsandbytes."""

    quant_method: Literal["bitsandbytes"] = "bitsandbytes"
    load_in_4bit: Flag = None
    load_in_8bit: Flag = None
    bnb_4bit_quant_type: Text = None


class PackedIntegers(OpenModel):
    """The ``quantization_config`` of GPTQ and AWQ."""

    quant_method: Literal["gptq", "awq"]
    bits: Number = None
    group_size: Integer = None
    desc_act: Flag = None


class Fp8(OpenModel):
    """The ``quantization_config`` of 8-bit floats."""

    quant_method: Literal["fp8"]
    weight_block_size: Integers = None
    activation_scheme: Text = None


class CompressedTensors(OpenModel):
    """The ``quantization_config`` of compressed-tensors."""

    quant_method: Literal["compressed-tensors"]
    format: Text = None


class OtherQuantization(OpenModel):
    """The ``quantization_config`` of any other method."""

    quant_method: Text = None


_UNION_TAG_BY_METHOD = {
    "bitsandbytes": "<bnb>",
    "gptq": "<packed>",
    "awq": "<packed>",
    "fp8": "<fp8>",
}


def _quantization_union_tag(value: Any) -> str:
    block = value.model_dump() if isinstance(value, OpenModel) else value
    if not isinstance(block, dict):
        return "<other>"
    method = block.get("quant_method")
    if "quant_method" not in block and ("load_in_4bit" in block or "load_in_8bit" in block):
        return "<bnb>"
    if method is None and "bits" in block:
        return "<mlx>"
    return (
        "<compressed>"
        if method == "compressed-tensors"
        else _UNION_TAG_BY_METHOD.get(str(method), "<other>")
    )


Quantization = Annotated[
    Annotated[MlxQuantization, Tag("<mlx>")]
    | Annotated[BitsAndBytes, Tag("<bnb>")]
    | Annotated[PackedIntegers, Tag("<packed>")]
    | Annotated[Fp8, Tag("<fp8>")]
    | Annotated[CompressedTensors, Tag("<compressed>")]
    | Annotated[OtherQuantization, Tag("<other>")],
    Discriminator(_quantization_union_tag),
    AnyOf(),
]
