"""Look up transformers' value of a config key, under any name that a runtime uses for it."""

import re
from collections.abc import Collection, Iterator
from typing import Any

from validate_model.schema.key_aliases import OUTPUT_SWITCHES, synonyms_of
from validate_model.schema.problems import KeyPath
from validate_model.schema.rope import by_layer_type

_TEXT_CONFIG_NAMES = synonyms_of("text_config")
_LOCAL_ROPE_BASE_KEY = re.compile(r"(local|swa|sliding).*(theta|base)|rope_local")


# Keys for training, initialisation, kernels and precision, which do not change what inference
# should compute.
_INERT_KEY = re.compile(
    rf"{OUTPUT_SWITCHES}"
    r"|drop|init|loss|jitter|token_i(d|ndex)|^use_(cache|mamba|assoc)|fp32|upcast|^_"
    r"|^time_step_(min|max|floor|scale)|rescale_prenorm|pretraining|chunk_size$|^max_|dtype"
    r"|^(model_type|architectures|problem_type|return_dict|is_decoder|num_logits_to_keep)$"
    r"|^summary_|^linear_(a_log|dt)_|nextn|mtp|overlap|^rope_(parameters|scaling|theta)$"
    r"|partial_rotary|^n_positions$|^attn_impl|projector"
)


def is_inert(key: str) -> bool:
    """Whether a config key has no effect on what inference computes."""
    return bool(_INERT_KEY.search(key))


def text_section(config: dict[str, Any]) -> KeyPath:
    """The path of the language model's section of a config; empty if the config is flat."""
    return next(((name,) for name in _TEXT_CONFIG_NAMES if isinstance(config.get(name), dict)), ())


def rope_spellings(values: dict[str, Any]) -> dict[str, Any]:
    """Spell transformers 5's ``rope_parameters`` as the keys that transformers 4 wrote."""
    rope = values.get("rope_parameters")
    if not isinstance(rope, dict) or not rope:
        return {}
    flat: dict[str, Any] = {"rope_parameters": rope}
    if by_layer_type(rope):
        flat["rope_local_base_freq"] = (rope.get("sliding_attention") or {}).get("rope_theta")
        rope = rope.get("full_attention") or {}
    flat["rope_theta"] = flat["rotary_emb_base"] = rope.get("rope_theta")
    flat["partial_rotary_factor"] = flat["rotary_pct"] = rope.get("partial_rotary_factor")
    flat["original_max_position_embeddings"] = rope.get("original_max_position_embeddings")
    flat = {key: value for key, value in flat.items() if value is not None}
    flat["rope_scaling"] = None
    if (kind := rope.get("rope_type", "default")) != "default":
        # Write both `type` and `rope_type`, since some model classes read only one of them.
        shared = (
            ("rope_theta",) if kind == "proportional" else ("rope_theta", "partial_rotary_factor")
        )
        flat["rope_scaling"] = {k: v for k, v in rope.items() if k not in shared} | {"type": kind}
    return flat


def other_names(key: str, fields: Collection[str] = ()) -> list[str]:
    """List a config key's synonyms, except those that the runtime has as separate ``fields``.

    A runtime that has both `rms_norm_eps` and `layer_norm_epsilon` means two settings by them.
    """
    return [name for name in synonyms_of(key) if name != key and name not in fields]


def lookup(key: str, values: dict[str, Any], fields: Collection[str] = ()) -> Any:
    """Return a config key's value under any of its synonyms; raise ``KeyError`` if it has none."""
    known = values | rope_spellings(values)
    if _LOCAL_ROPE_BASE_KEY.search(key):
        key = key if key in known else "rope_local_base_freq"
    if key in known:
        return known[key]
    for other in other_names(key, fields):
        if known.get(other) is not None:
            return known[other]
    heads, hidden = known.get("num_attention_heads"), known.get("hidden_size")
    if key == "head_dim" and isinstance(heads, int) and isinstance(hidden, int) and heads > 0:
        return hidden // heads
    if key == "partial_rotary_factor" and "rope_theta" in known:
        return 1.0
    if key == "rotary_dim" and "rope_theta" in known:
        return int(lookup("head_dim", values) * known.get("partial_rotary_factor", 1))
    raise KeyError(key)


def is_rope_key(key: str) -> bool:
    """Whether a config key is a setting of the rotary position embedding."""
    return bool(re.search(r"rope|rotary|original_max_position", key))


def is_synonym(one: str, other: str) -> bool:
    """Whether two config keys are names for one setting."""
    return other in synonyms_of(one)


def config_entries(document: dict[str, Any], prefix: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Yield each key path and value of a config, an object's members before the object."""
    for key, value in document.items():
        if isinstance(value, dict) and len(prefix) < 3 and len(value) < 200:
            yield from config_entries(value, (*prefix, key))
        yield (*prefix, key), value
