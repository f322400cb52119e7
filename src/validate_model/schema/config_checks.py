"""Checks across the fields of a parsed config."""

from collections.abc import Iterator
from typing import Any

from validate_model.schema import limits
from validate_model.schema.config import SUB_CONFIGS, ModelConfig
from validate_model.schema.problems import KeyPath, Problem, dotted, show_value
from validate_model.schema.rope import BaseRope, DynamicRope, LinearRope, Llama3Rope, LongRope

_UPPER_BOUNDS = {
    "num_hidden_layers": limits.LAYERS,
    "num_experts": limits.EXPERTS,
    "hidden_size": limits.DIMENSION,
    "intermediate_size": limits.DIMENSION,
    "moe_intermediate_size": limits.DIMENSION,
    "vocab_size": limits.DIMENSION,
    "head_dim": 2**16,
    "qk_rope_head_dim": 2**16,
    "num_attention_heads": 2**16,
    "num_key_value_heads": 2**16,
}
_MUST_BE_POSITIVE_KEYS = ("hidden_size", "num_attention_heads", "num_key_value_heads")


def cross_check(config: ModelConfig) -> Iterator[Problem]:
    """Yield the problems of a config whose sizes are absurd or contradict each other."""
    sections = list(_config_and_sub_configs(config))
    beyond = [problem for section in sections for problem in _oversized_value_problems(section)]
    yield from beyond
    if not beyond:
        text = config.text
        yield from _inconsistent_count_problems(text)
        for path, rope in text._ropes():
            yield from _rope_problems(text, path, rope)


def head_width(config: ModelConfig) -> int | None:
    """The number of dimensions in an attention head that RoPE gets, before any partial factor."""
    for width in (config.qk_rope_head_dim, config.head_dim):
        if width:
            return width if isinstance(width, int) else None
    hidden, heads = config.hidden_size, config.num_attention_heads
    return (
        hidden // heads
        if isinstance(hidden, int) and isinstance(heads, int) and heads > 0
        else None
    )


def _config_and_sub_configs(config: ModelConfig) -> Iterator[ModelConfig]:
    yield config
    for name in SUB_CONFIGS:
        if (nested := getattr(config, name)) is not None:
            yield from _config_and_sub_configs(nested)


def _value_problem(config: ModelConfig, path: KeyPath, complaint: str, fix: str) -> Problem:
    origin = config._path_of(*path)
    return Problem("value", f"`{dotted(origin)}` {complaint}", origin, fix=fix)


def _oversized_value_problems(config: ModelConfig) -> Iterator[Problem]:
    # Towers and rarer architectures have their own names for the number of layers.
    depths = (key for key in config.model_extra or () if key.endswith(("depth", "layers")))
    for name, most in (_UPPER_BOUNDS | dict.fromkeys(depths, limits.LAYERS)).items():
        value = getattr(config, name)
        for size in value if isinstance(value, list) else [value]:
            if isinstance(size, int) and size > most:
                origin = config._path_of(name)
                message = (
                    f"`{dotted(origin)}` is {show_value(size)}; no real model exceeds {most:,}"
                )
                yield Problem("limit", message, origin)
                break


def _inconsistent_count_problems(config: ModelConfig) -> Iterator[Problem]:
    for name in _MUST_BE_POSITIVE_KEYS:
        if isinstance(value := getattr(config, name), int) and value <= 0:
            fix = "Set it to the size that the model was trained with."
            yield _value_problem(config, (name,), f"is {value}, but must be positive", fix)
    for name in ("rms_norm_eps", "layer_norm_eps"):
        if (value := getattr(config, name)) is not None and not value >= 0:
            fix = "Set it to the small positive number that the model was trained with."
            yield _value_problem(config, (name,), f"is {value}, but cannot be negative", fix)
    heads, groups = config.num_attention_heads, config.num_key_value_heads
    if (
        isinstance(heads, int)
        and isinstance(groups, int)
        and min(heads, groups) > 0
        and heads % groups
    ):
        complaint = (
            f"is {groups}, which does not divide `{config.source_of('num_attention_heads')}` "
            f"({heads})"
        )
        fix = "Set both to the head counts that the model was trained with."
        yield _value_problem(config, ("num_key_value_heads",), complaint, fix)
    depth, kinds = config.num_hidden_layers, config.layer_types
    extra = getattr(config, "num_nextn_predict_layers", None)
    # Some configs also list their multi-token prediction layers.
    if isinstance(depth, int) and kinds is not None and len(kinds) - depth not in (0, extra):
        complaint = (
            f"has {len(kinds)} entries, but `{config.source_of('num_hidden_layers')}` is {depth}"
        )
        yield _value_problem(config, ("layer_types",), complaint, "Give one entry per layer.")
    experts, chosen = config.num_experts, config.num_experts_per_tok
    if (
        isinstance(experts, int)
        and isinstance(chosen, int)
        and experts > 1
        and not 0 < chosen <= experts
    ):
        complaint = f"is {chosen}, but there are {experts} experts"
        yield _value_problem(
            config,
            ("num_experts_per_tok",),
            complaint,
            f"Set it to the trained number, from 1 to {experts}.",
        )


def _rope_problems(config: ModelConfig, path: KeyPath, rope: BaseRope) -> Iterator[Problem]:
    def problem(key: str, complaint: str, fix: str) -> Problem:
        return _value_problem(config, (*path, key), complaint, fix)

    restore = "Copy it from the config of the model that this one was made from."
    required: tuple[str, ...] = ()
    if isinstance(rope, LinearRope | Llama3Rope | DynamicRope) and not hasattr(rope, "alpha"):
        required = ("factor",)
    elif isinstance(rope, LongRope):
        required = ("long_factor", "short_factor")
    for key in required:
        if getattr(rope, key) is None:
            yield problem(key, "is missing, but this kind of rope scaling needs it", restore)
    for key in ("rope_theta", "factor"):
        value: Any = getattr(rope, key, None)
        if isinstance(value, int | float) and not value > 0:
            yield problem(key, f"is {value}, but must be positive", restore)
    share = rope.partial_rotary_factor
    if share is not None and share < 0:
        yield problem("partial_rotary_factor", f"is {share}, but cannot be negative", restore)
    for key, complaint in _rope_lists_of_wrong_length(rope, head_width(config)):
        yield problem(key, complaint, restore)


def _rope_lists_of_wrong_length(rope: BaseRope, width: int | None) -> Iterator[tuple[str, str]]:
    """Yield each rope key whose list does not fit the head's width, with the complaint."""
    share = rope.partial_rotary_factor
    if width is None or width <= 0 or not 0 <= (share or 0) <= 1:
        return
    pairs = int(width * (share or 1)) // 2
    if isinstance(rope, LongRope):
        for key in ("long_factor", "short_factor"):
            if isinstance(factors := getattr(rope, key), list) and len(factors) != pairs:
                complaint = (
                    f"has {len(factors)} entries, but the rotary width {2 * pairs} needs {pairs}"
                )
                yield key, complaint
    # Without an explicit `partial_rotary_factor`, the config class's default may rotate only a half
    # or a quarter of the head.
    sections = rope.mrope_section
    fitting = (pairs, pairs // 2, pairs // 4) if share is None else (pairs,)
    if isinstance(sections, list) and sum(sections) not in fitting:
        complaint = f"adds up to {sum(sections)}, but the rotary width {2 * pairs} needs {pairs}"
        yield "mrope_section", complaint
