"""Cast and quantize a lazy model with the converters' own functions, in any release."""

import contextlib
import importlib
import inspect
from collections.abc import Callable
from typing import Any

import mlx.core as mx
from mlx.utils import tree_map_with_path

from .releases import supported_options


def cast(model: Any, dtype: Any) -> None:
    """Cast each float parameter to ``dtype``, unless the model's ``cast_predicate`` excludes it."""
    may_cast = getattr(model, "cast_predicate", None) or (lambda _: True)

    def cast_one(path: str, array: mx.array) -> mx.array:
        is_cast = may_cast(path) and mx.issubdtype(array.dtype, mx.floating)
        return array.astype(dtype) if is_cast else array

    model.update(tree_map_with_path(cast_one, model.parameters()))


def lm_quantizer() -> Any:
    """mlx-lm's ``quantize_model``."""
    return importlib.import_module("mlx_lm.utils").quantize_model


def vlm_quantizer() -> tuple[Any, Callable[[str], bool]]:
    """Return mlx-vlm's ``quantize_model``, and its predicate for the towers that it skips."""
    converter = importlib.import_module("mlx_vlm.convert")
    try:
        quantizer = importlib.import_module("mlx_vlm.quant_utils").quantize_model
    except (ImportError, AttributeError):  # older releases borrow mlx-lm's
        quantizer = lm_quantizer()
    return quantizer, converter.skip_multimodal_module


def quantize(
    quantizer: Any, model: Any, block: dict[str, Any], is_skipped: Any = lambda _: False
) -> None:
    """Quantize as the converter would, applying any per-layer settings in the config ``block``."""
    usual = getattr(model, "quant_predicate", None)

    def choose(path: str, module: Any, *more: Any) -> Any:
        if isinstance(block.get(path), dict | bool):
            return block[path]
        return not is_skipped(path) and (usual(path, module, *more) if usual else True)

    mode = supported_options(quantizer, mode=block.get("mode") or "affine")
    with contextlib.redirect_stdout(None):
        quantizer(
            model, {}, block.get("group_size"), block.get("bits"), quant_predicate=choose, **mode
        )


def is_kept_unquantized(model: Any, path: str, module: Any) -> bool:
    """Whether a model's own rule exempts a layer, as where it reads that weight directly."""
    if (usual := getattr(model, "quant_predicate", None)) is None:
        return False
    # Early releases also pass it the config.
    config: tuple[Any, ...] = ({},) * (len(inspect.signature(usual).parameters) - 2)
    return not usual(path, module, *config)
