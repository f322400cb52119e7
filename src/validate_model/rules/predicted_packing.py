"""Explain why a predicted runtime would refuse MLX-quantized weights, and how to fix that."""

import re
from typing import Any, TypeGuard

from validate_model.analysis.prediction.predicted_config import DecodedConfig
from validate_model.analysis.prediction.predicted_files import PredictedPacking
from validate_model.schema.phrasing import quote_names, tensors_named
from validate_model.schema.problems import show_value
from validate_model.worker.protocol import Tensor
from validate_model.worker.protocol.towers import is_of_a_tower

_MLX_QUANTIZATION_KEYS = ("group_size", "bits", "mode")
_NON_LAYER_KEYS = (*_MLX_QUANTIZATION_KEYS, "quant_method", "linear_class", "quantization_mode")


def packing_refusal(packing: PredictedPacking) -> tuple[str, str | None] | None:
    """Say why a predicted runtime would refuse the quantization, if it would."""
    config, tensors = packing.config, packing.tensors
    key, name = config.facts.quantization.block, config.runtime
    block = config.raw.get(key or "")
    if key and _is_mlx_quantization_block(block, key):
        return _refusal_of_settings(config, block) or _refusal_of_tensors(
            config, block, tensors or {}, packing.actual
        )
    if not _is_mlx_quantized(config.raw, tensors):
        return None
    if key is None:
        return f"{name} cannot load MLX-quantized weights", "Use the unquantized model."
    return (
        f"{name} reads the quantization settings from `{key}` alone, which lacks them",
        f"Add `{key}`.",
    )


def _is_mlx_quantization_block(block: Any, key: str) -> TypeGuard[dict[str, Any]]:
    return isinstance(block, dict) and (
        key == "quantization" or block.get("quant_method") in (None, "afq")
    )


def _is_mlx_quantized(raw: dict[str, Any], tensors: dict[str, Tensor] | None) -> bool:
    if tensors:
        endings = {name.rpartition(".")[2] for name in tensors}
        return "scales" in endings and "qweight" not in endings
    keys = ("quantization", "quantization_config")
    return any(_is_mlx_quantization_block(raw.get(key), key) and "bits" in raw[key] for key in keys)


def _quantization_settings(block: dict[str, Any]) -> dict[str, Any]:
    return {"mode": "affine"} | {key: block[key] for key in _MLX_QUANTIZATION_KEYS if key in block}


def _refusal_of_settings(
    config: DecodedConfig, block: dict[str, Any]
) -> tuple[str, str | None] | None:
    policy, name, settings = (
        config.facts.quantization,
        config.runtime,
        _quantization_settings(block),
    )
    if (
        "group_size" not in settings
        or (policy.group_sizes and settings["group_size"] not in policy.group_sizes)
        or settings.get("bits") not in policy.bits
        or settings["mode"] not in policy.modes
    ):
        sizes = (
            f" in groups of {quote_names(map(str, policy.group_sizes))}"
            if policy.group_sizes
            else ""
        )
        return (
            f"{name} does not support the quantization {show_value(settings)}",
            f"It has the modes {quote_names(policy.modes)}, with "
            f"{quote_names(map(str, policy.bits), 9)} "
            f"bits{sizes}.",
        )
    for path, own in block.items():
        if path in _NON_LAYER_KEYS or isinstance(own, bool):
            continue
        whole = isinstance(own, dict) and {"group_size", "bits"} <= own.keys()
        if policy.per_layer and not whole:
            return (
                f"{name} takes `{path}` in `{policy.block}` for a layer's path, and cannot decode "
                "its value",
                "Give it its own `group_size` and `bits`, or remove it.",
            )
        # Only projections, the head and the embedding count, since the runtime reads a MoE router's
        # settings separately.
        is_linear = re.search(r"(_proj|lm_head|embed_tokens)$", path)
        if not policy.per_layer and whole and is_linear and _quantization_settings(own) != settings:
            return _settings_mismatch_refusal(name, path, _quantization_settings(own), settings)
    return None


def _refusal_of_tensors(
    config: DecodedConfig,
    block: dict[str, Any],
    tensors: dict[str, Tensor],
    actual: dict[str, dict[str, Any]],
) -> tuple[str, str | None] | None:
    policy, name = config.facts.quantization, config.runtime
    layers = "_proj|embed_tokens" + (
        "|lm_head" if config.architecture not in policy.plain_head else ""
    )
    plain = [
        key
        for key, t in tensors.items()
        if re.search(rf"({layers})\.weight$", key) and t.dtype != "U32" and not is_of_a_tower(key)
    ]
    if plain and not policy.plain_layers:
        return f"{name} needs every layer quantized, but {tensors_named(plain)} are not", None
    for path, found in actual.items():
        own = block.get(path) if policy.per_layer else None
        used = _quantization_settings(own if isinstance(own, dict) else block)
        if used != found:
            return _settings_mismatch_refusal(name, path, found, used)
    return None


def _settings_mismatch_refusal(
    runtime: str, path: str, found: dict[str, Any], used: dict[str, Any]
) -> tuple[str, None]:
    return (
        f"`{path}` is packed as {show_value(found)}, but {runtime} unpacks it as "
        f"{show_value(used)}",
        None,
    )
