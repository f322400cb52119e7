"""What a predicted runtime makes of quantized weights."""

import re
from collections.abc import Iterator
from typing import Any, TypeGuard

from validate_model.rules import catalog, quantization
from validate_model.rules.phrasing import listed, tensors_named
from validate_model.rules.predicted_config import NotKnown, Reading
from validate_model.runtimes.profile import Prediction, Profile
from validate_model.schema.config import ModelConfig
from validate_model.schema.header import FLOAT_DTYPES, Tensor
from validate_model.schema.problems import shown
from validate_model.schema.results import Finding
from validate_model.schema.snapshot import CONFIG

_MLX_SETTINGS = ("group_size", "bits", "mode")
_NO_LAYERS = (*_MLX_SETTINGS, "quant_method", "linear_class", "quantization_mode")


def format_for(
    facts: Prediction, config: ModelConfig, tensors: dict[str, Tensor] | None
) -> tuple[str, str] | None:
    """A runtime that reads ``quantization_config`` goes by its word, whatever the tensors are."""
    declared = quantization.declared_method(config)
    stated = (
        (declared, "") if declared and facts.quantization.block == "quantization_config" else None
    )
    return quantization.foreign_format(config, tensors) or stated


def foreign_outcome(
    profile: Profile,
    facts: Prediction,
    config: ModelConfig,
    found: tuple[str, str],
    tensors: dict[str, Tensor] | None,
) -> Finding | NotKnown | None:
    method, head = found[0], (tensors or {}).get("lm_head.weight")
    if method in facts.quantization.needs_tied_head and head and head.dtype in FLOAT_DTYPES:
        return quantization.foreign_finding(
            config, found, profile.name, "`lm_head` is not quantized"
        )
    if method in facts.quantization.not_known:
        return NotKnown(f"whether {profile.name} loads this {method} checkpoint is not known")
    if method not in profile.quant_methods:
        return quantization.foreign_finding(config, found, profile.name)
    return None


def mlx_quantization_findings(
    reading: Reading, tensors: dict[str, Tensor] | None, actual: dict[str, dict[str, Any]]
) -> Iterator[Finding]:
    """``actual`` has each layer's settings as the shapes show them."""
    key, name = reading.facts.quantization.block, reading.runtime
    block = reading.raw.get(key or "")
    if key and _is_mlx_block(block, key):
        refusal = _of_block(reading, block) or _of_tensors(reading, block, tensors or {}, actual)
    elif not _is_packed(reading.raw, tensors):
        refusal = None
    elif key is None:
        refusal = f"{name} cannot load MLX-quantized weights", "Use the unquantized model."
    else:
        complaint = f"{name} reads the quantization settings from `{key}` alone, which lacks them"
        refusal = complaint, f"Add `{key}`."
    if refusal:
        yield catalog.QUANTIZATION_MISMATCH(*refusal, file=CONFIG, subject=key or "quantization")


def _is_mlx_block(block: Any, key: str) -> TypeGuard[dict[str, Any]]:
    return isinstance(block, dict) and (
        key == "quantization" or block.get("quant_method") in (None, "afq")
    )


def _is_packed(raw: dict[str, Any], tensors: dict[str, Tensor] | None) -> bool:
    if tensors:
        endings = {name.rpartition(".")[2] for name in tensors}
        return "scales" in endings and "qweight" not in endings
    keys = ("quantization", "quantization_config")
    return any(_is_mlx_block(raw.get(key), key) and "bits" in raw[key] for key in keys)


def _settings(block: dict[str, Any]) -> dict[str, Any]:
    return {"mode": "affine"} | {key: block[key] for key in _MLX_SETTINGS if key in block}


def _of_block(reading: Reading, block: dict[str, Any]) -> tuple[str, str | None] | None:
    policy, name, settings = reading.facts.quantization, reading.runtime, _settings(block)
    if (
        "group_size" not in settings
        or (policy.group_sizes and settings["group_size"] not in policy.group_sizes)
        or settings.get("bits") not in policy.bits
        or settings["mode"] not in policy.modes
    ):
        sizes = f" in groups of {listed(map(str, policy.group_sizes))}" * bool(policy.group_sizes)
        return (
            f"{name} does not support the quantization {shown(settings)}",
            f"It has the modes {listed(policy.modes)}, with {listed(map(str, policy.bits), 9)} "
            f"bits{sizes}.",
        )
    for path, own in block.items():
        if path in _NO_LAYERS or isinstance(own, bool):
            continue
        whole = isinstance(own, dict) and {"group_size", "bits"} <= own.keys()
        if policy.per_layer and not whole:
            return (
                f"{name} takes `{path}` in `{policy.block}` for a layer's path, and cannot decode "
                "its value",
                "Give it its own `group_size` and `bits`, or remove it.",
            )
        # A router is read apart from the other layers.
        is_linear = re.search(r"(_proj|lm_head|embed_tokens)$", path)
        if not policy.per_layer and whole and is_linear and _settings(own) != settings:
            return _other_packing(name, path, _settings(own), settings)
    return None


def _of_tensors(
    reading: Reading,
    block: dict[str, Any],
    tensors: dict[str, Tensor],
    actual: dict[str, dict[str, Any]],
) -> tuple[str, str | None] | None:
    policy, name = reading.facts.quantization, reading.runtime
    layers = "_proj|embed_tokens" + "|lm_head" * (reading.architecture not in policy.plain_head)
    plain = [
        key
        for key, t in tensors.items()
        if re.fullmatch(rf"(?!.*(vis|audio)).*({layers})\.weight", key) and t.dtype != "U32"
    ]
    if plain and not policy.plain_layers:
        return f"{name} needs every layer quantized, but {tensors_named(plain)} are not", None
    for path, found in actual.items():
        own = block.get(path) if policy.per_layer else None
        used = _settings(own if isinstance(own, dict) else block)
        if used != found:
            return _other_packing(name, path, found, used)
    return None


def _other_packing(
    runtime: str, path: str, found: dict[str, Any], used: dict[str, Any]
) -> tuple[str, None]:
    return f"`{path}` is packed as {shown(found)}, but {runtime} unpacks it as {shown(used)}", None
