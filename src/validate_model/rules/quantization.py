"""Quantization formats that a runtime lacks, and blocks that no longer describe the weights."""

from collections.abc import Iterator
from typing import Any

from validate_model.rules import catalog
from validate_model.rules.phrasing import listed
from validate_model.schema.config import ModelConfig
from validate_model.schema.evidence import Attempt
from validate_model.schema.header import Tensor
from validate_model.schema.problems import shown
from validate_model.schema.quantization import MlxQuantization
from validate_model.schema.results import Finding
from validate_model.schema.snapshot import CONFIG

_TELLTALES = {
    "bitsandbytes": (".absmax", ".quant_map", ".SCB", "bitsandbytes__nf4", "bitsandbytes__fp4"),
    "gptq": (".g_idx",),
    "awq": (".qweight",),
    "compressed-tensors": (".weight_packed",),
    "fp8": (".weight_scale_inv", ".weight_scale"),
}


def declared_method(config: ModelConfig) -> str | None:
    block = config.quantization_config or config.text.quantization_config
    return None if block is None else getattr(block, "quant_method", None)


def foreign_format(
    config: ModelConfig, tensors: dict[str, Tensor] | None
) -> tuple[str, str] | None:
    """The name of another library's format, and a tensor that shows it, if there are weights."""
    declared = declared_method(config)
    if tensors is None:
        return (declared, "") if declared and not config.quantization else None
    for method, endings in _TELLTALES.items():
        if name := next((name for name in tensors if name.endswith(endings)), None):
            return declared or method, name
    eight_bit = (name for name, t in tensors.items() if t.dtype in ("F8_E4M3", "I8", "U8"))
    name = next(eight_bit, None) if declared and not config.quantization else None
    return (declared, name) if declared and name else None


def foreign_finding(
    config: ModelConfig, found: tuple[str, str], runtime: str, detail: str = ""
) -> Finding:
    method, tensor = found
    block = config.quantization_config or config.text.quantization_config
    variant = f" ({shown(kind)})" if (kind := getattr(block, "format", None)) else ""
    example = f", as `{tensor}` shows" if tensor else ""
    return catalog.QUANTIZATION_FOREIGN(
        f"the weights are quantized with {method}{variant}{example}, which {runtime} cannot load"
        + (f": {detail}" if detail else ""),
        file=CONFIG if block else None,
        subject="quantization_config" if block else tensor,
        runtime=runtime,
    )


def stale_block(
    config: ModelConfig, attempt: Attempt, tensors: dict[str, Tensor]
) -> Iterator[Finding]:
    block, actual = config.quantization, attempt.quantized
    key = "quantization" if block else "quantization_config"

    def stale(message: str, fix: str) -> Finding:
        return catalog.QUANTIZATION_STALE(message, fix, file=CONFIG, subject=key)

    if not actual:
        plain = all(
            tensor.dtype not in ("F8_E4M3", "I8", "U8", "U32") for tensor in tensors.values()
        )
        if plain and (block or declared_method(config)):
            yield stale(f"the config has `{key}`, but no layer is quantized", f"Remove `{key}`.")
    elif block:
        if unknown := misplaced_overrides(block, actual):
            message = (
                f"`quantization` has settings for {listed(unknown)}, but no layer has that path"
            )
            yield stale(message, "Key each entry by the layer's path after `sanitize`.")
        elif (rest := _others(block, actual)) and _settings(block) not in rest:
            message = (
                f"`quantization` says {shown(_settings(block))}, but the weights are packed as"
            )
            yield stale(f"{message} {shown(rest[0])}", f"Set `quantization` to {shown(rest[0])}.")


def misplaced_overrides(block: MlxQuantization, actual: dict[str, dict[str, Any]]) -> list[str]:
    """Entries that name no layer, while some layer goes without the entry that it needs."""
    needed = any(settings != _settings(block) for settings in _others(block, actual))
    unknown = [
        p for p, value in block.overrides.items() if isinstance(value, dict) and p not in actual
    ]
    return unknown if needed else []


def _settings(block: MlxQuantization) -> dict[str, Any]:
    return {"group_size": block.group_size, "bits": block.bits, "mode": block.mode or "affine"}


def _others(block: MlxQuantization, actual: dict[str, dict[str, Any]]) -> list[dict[str, Any]]:
    overrides = block.overrides
    return [settings for path, settings in actual.items() if path not in overrides]
