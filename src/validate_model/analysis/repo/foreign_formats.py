"""Recognise the quantization formats of other libraries."""

from dataclasses import dataclass

from validate_model.schema.config import ModelConfig
from validate_model.worker.protocol import Tensor

_TENSOR_SUFFIXES_BY_METHOD = {
    "bitsandbytes": (".absmax", ".quant_map", ".SCB", "bitsandbytes__nf4", "bitsandbytes__fp4"),
    "gptq": (".g_idx",),
    "awq": (".qweight",),
    "compressed-tensors": (".weight_packed",),
    "fp8": (".weight_scale_inv", ".weight_scale"),
}


@dataclass(frozen=True)
class ForeignFormat:
    """Weights that are quantized by another library's ``method``, such as GPTQ.

    ``tensor`` is a tensor whose name or dtype shows the method, if there are weights. ``refusal``
    is the runtime's reason for refusing them, if known.
    """

    method: str
    tensor: str = ""
    refusal: str = ""


def declared_method(config: ModelConfig) -> str | None:
    """The ``quant_method`` in a config's ``quantization_config``, if it has one."""
    block = config.quantization_config or config.text.quantization_config
    return None if block is None else getattr(block, "quant_method", None)


def foreign_format(config: ModelConfig, tensors: dict[str, Tensor] | None) -> ForeignFormat | None:
    """Recognise another library's quantization by the tensors, or else by the config."""
    declared = declared_method(config)
    if tensors is None:
        return ForeignFormat(declared) if declared and not config.quantization else None
    for method, endings in _TENSOR_SUFFIXES_BY_METHOD.items():
        if name := next((name for name in tensors if name.endswith(endings)), None):
            return ForeignFormat(declared or method, name)
    eight_bit = (name for name, t in tensors.items() if t.dtype in ("F8_E4M3", "I8", "U8"))
    name = next(eight_bit, None) if declared and not config.quantization else None
    return ForeignFormat(declared, name) if declared and name else None
