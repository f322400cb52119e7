"""Normalise every config layout to one form, and record the original key of each value."""

from typing import Any

from validate_model.schema.config import SUB_CONFIGS
from validate_model.schema.key_aliases import ALIASES
from validate_model.schema.problems import KeyPath
from validate_model.schema.rope import by_layer_type

Sources = dict[KeyPath, KeyPath]

_ROPE_KEY_SPELLINGS = {
    "rope_theta": ("rope_theta", "rotary_emb_base"),
    "partial_rotary_factor": ("partial_rotary_factor", "rotary_pct"),
}


def normalise(
    raw: dict[str, Any], sources: Sources, new: KeyPath = (), old: KeyPath = ()
) -> dict[str, Any]:
    """Rewrite a config under transformers 5's names, noting each key's origin in ``sources``.

    ``new`` and ``old`` are the place of ``raw`` in the result and in the file.
    """
    # Some exporters write a null in a nested config as the string "None".
    config = {key: None if old and value == "None" else value for key, value in raw.items()}
    for name, aliases in ALIASES.items():
        alias = next((key for key in aliases.exact if config.get(key) is not None), None)
        if alias and config.get(name) is None:
            config[name] = config.pop(alias)
            sources[(*new, name)] = (*old, alias)
    _gather_rope_parameters(config, sources, new, old)
    for name in SUB_CONFIGS:
        if isinstance(nested := config.get(name), dict):
            origin = sources.setdefault((*new, name), (*old, name))
            config[name] = normalise(nested, sources, (*new, name), origin)
    return config


def _gather_rope_parameters(
    config: dict[str, Any], sources: Sources, new: KeyPath, old: KeyPath
) -> None:
    # As in transformers 5.27: `rope_scaling` replaces `rope_parameters` whole, and top-level
    # keys only fill the gaps.
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    scaling = config.pop("rope_scaling", None)
    block = scaling or config.get("rope_parameters")
    shared = {}
    for name, spellings in _ROPE_KEY_SPELLINGS.items():
        for spelling in spellings:
            if (value := config.pop(spelling, None)) is not None and name not in shared:
                shared[name] = (value, (*old, spelling))
    if not block and not shared:
        config["rope_parameters"] = None
        return
    if isinstance(block, int | float) and not isinstance(block, bool):
        # Falcon-H1 gives `rope_scaling` as a bare number, which is the linear factor.
        block = {"rope_type": "linear", "factor": block}
    here, there = (*new, "rope_parameters"), (*old, key)
    sources[here] = there
    if isinstance(block, dict) and by_layer_type(block):
        loose = {k: (v, (*there, k)) for k, v in block.items() if not isinstance(v, dict | None)}
        layers = {
            layer: item
            and _normalise_rope_block(
                item, shared | loose, sources, (*here, layer), (*there, layer)
            )
            for layer, item in block.items()
            if layer not in loose and item != {}
        }
        config["rope_parameters"] = layers if any(layers.values()) else None
    elif isinstance(block, dict) or not block:
        config["rope_parameters"] = _normalise_rope_block(block or {}, shared, sources, here, there)
    else:
        config["rope_parameters"] = block


def _normalise_rope_block(
    block: dict[str, Any],
    shared: dict[str, tuple[Any, KeyPath]],
    sources: Sources,
    new: KeyPath,
    old: KeyPath,
) -> dict[str, Any]:
    rope = dict(block)
    older_kind = rope.pop("type", None)
    if rope.get("rope_type") is None and older_kind is not None:
        rope["rope_type"] = older_kind
        sources[(*new, "rope_type")] = (*old, "type")
    for name, (value, origin) in shared.items():
        if rope.get(name) is None and name != "type":
            rope[name] = value
            sources[(*new, name)] = origin
    if rope.get("rope_type") is None:
        rope["rope_type"] = "default"
    # The first Phi-3 releases called longrope "su" and "yarn".
    if rope["rope_type"] == "su" or (rope["rope_type"] == "yarn" and "long_factor" in rope):
        rope["rope_type"] = "longrope"
    return rope
