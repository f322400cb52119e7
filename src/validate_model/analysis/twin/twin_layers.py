"""Cut a config down to its first few layers, keeping one layer of each type."""

import re
from typing import Any

from validate_model.schema.key_aliases import names_in_any_section

_LAYER_COUNT_KEYS = names_in_any_section("num_hidden_layers")
_LAYER_PERIOD_KEY = re.compile(
    r"(window_pattern|_interval|_period|_freq|sparse_step|layer_step|layer_group_size|every_n_layers)$"
)
_LEADING_DENSE_LAYERS_KEY = re.compile(r"first_k_dense|dense_layers$|layer_start_index")
_LAYER_INDICES_KEY = re.compile(r"(layers?|idxs|indexes|indices|layer_ids)$")
_LAYER_TYPES_KEY = re.compile(r"layers?_(block_)?types?$|pattern$")
_MIN_LAYERS, _MAX_LEADING_LAYERS = 2, 8


def with_few_layers(config: dict[str, Any]) -> dict[str, Any]:
    """Cut a config down to a few layers, with one of each kind."""
    counts = [key for key in _LAYER_COUNT_KEYS if type(config.get(key)) is int]
    small = dict(config)
    total = config[counts[0]] if counts else _count_listed_layers(config)
    if total <= _MIN_LAYERS + 2:
        return small
    spare = config.get("num_nextn_predict_layers") or 0
    per_layer = {
        key: value
        for key, value in config.items()
        if isinstance(value, list) or (isinstance(value, str) and _LAYER_TYPES_KEY.search(key))
        if len(value) in (total, total + spare) and not re.search("_factor$|section|token", key)
    }
    kept = _kept_layers(config, per_layer, total)
    if config.get("num_kv_shared_layers"):
        # Each layer that shares a KV cache needs an earlier layer of its own type.
        small["num_kv_shared_layers"], kept = len(kept), kept * 2
    for key, value in config.items():
        if key in counts:
            small[key] = max(len(kept) * value // total, 1)
        elif key in per_layer:
            items = [value[layer] for layer in kept]
            small[key] = "".join(items) if isinstance(value, str) else items
        elif _is_layer_index_list(key, value):
            small[key] = [n for n, layer in enumerate(kept) if layer in value] or [len(kept) - 1]
        elif type(value) is int and re.search("nextn|mtp.*layers|num_mtp", key):
            small[key] = 0
        elif type(value) is int and _LEADING_DENSE_LAYERS_KEY.search(key):
            small[key] = sum(layer < value for layer in kept)
        elif type(value) is int and re.search(
            "max_window_layers|layer_end_index|global_layers", key
        ):
            small[key] = (
                max(len(kept) - (total - value), 1) if value >= total - 1 else min(value, 1)
            )
    return small | _overrides_by_layer(config, kept)


def _overrides_by_layer(config: dict[str, Any], kept: list[int]) -> dict[str, Any]:
    """Renumber transformers 5's `per_layer_config` to match the layers that are kept."""
    if not isinstance(stated := config.get("per_layer_config"), dict):
        return {}
    own = {int(layer): settings for layer, settings in stated.items()}
    return {"per_layer_config": {str(n): own[old] for n, old in enumerate(kept) if old in own}}


def _count_listed_layers(config: dict[str, Any]) -> int:
    """Count the layers of a config that only lists their kinds."""
    listed = next(
        (value for key, value in config.items() if _LAYER_TYPES_KEY.search(key) and value), None
    )
    return len(listed) if isinstance(listed, list | str) else 0


def _is_layer_index_list(key: str, value: Any) -> bool:
    is_list = (
        isinstance(value, list) and value and all(type(item) is int and item >= 0 for item in value)
    )
    return bool(is_list and _LAYER_INDICES_KEY.search(key))


def _kept_layers(config: dict[str, Any], per_layer: dict[str, Any], total: int) -> list[int]:
    """Choose the layers to keep: one whole repeat of the pattern, and the first of each type."""
    integers = {key: value for key, value in config.items() if type(value) is int}
    period = max(
        (
            n
            for key, n in integers.items()
            if _LAYER_PERIOD_KEY.search(key) and n <= _MAX_LEADING_LAYERS
        ),
        default=1,
    )
    dense = max(
        (n for key, n in integers.items() if _LEADING_DENSE_LAYERS_KEY.search(key)), default=0
    )
    # A per-layer list with many distinct values holds widths, which do not make a new layer type.
    kinds = [v for v in per_layer.values() if len(set(map(str, v))) <= 4]
    marked = [
        v for key, v in config.items() if _is_layer_index_list(key, v) and key not in per_layer
    ]
    firsts: dict[str, int] = {}
    for layer in range(total):
        kind = (layer < dense, [v[layer] for v in kinds], [layer in v for v in marked])
        firsts.setdefault(str(kind), layer)
    # A list of layer indices in a sub-config may count from 0 or from 1, so it is left unchanged,
    # and the first layer that it names is kept.
    sections = (
        v for v in config.values() if isinstance(v, dict) and not v.keys() & {*_LAYER_COUNT_KEYS}
    )
    nested = [
        min(v) for section in sections for k, v in section.items() if _is_layer_index_list(k, v)
    ]
    early = (layer + 1 for layer in (*firsts.values(), *nested) if layer < _MAX_LEADING_LAYERS)
    prefix = max(_MIN_LAYERS, period, *early)
    return sorted({*range(min(prefix, total)), *firsts.values()})
