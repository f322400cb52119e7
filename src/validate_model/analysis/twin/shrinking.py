"""Shrink a config to that of its twin: a tiny copy of the model with the same architecture.

Head dimensions, rope, each layer type, attention head grouping and MoE routing are preserved.
"""

import math
import re
from typing import Any

from validate_model.analysis.repo.key_names import text_section
from validate_model.analysis.twin.twin_layers import with_few_layers
from validate_model.schema.key_aliases import OUTPUT_SWITCHES, names_in_any_section
from validate_model.schema.problems import value_at

VOCABULARY, WINDOW = 512, 12
_HIDDEN = names_in_any_section("hidden_size")
_VOCABULARIES = names_in_any_section("vocab_size")
_HEADS = names_in_any_section("num_attention_heads")
_GROUPS = re.compile(
    r"key_value_heads$|kv_heads$|n_head_kv|query_groups|key_heads$|^multi_query_group"
)
# The twin's size for each key, by the first matching pattern. The sizes differ from each other so
# that a runtime which confuses two keys is caught.
_SIZES = (
    (r"vocab_size|^num_classes$", VOCABULARY),
    (r"per_tok|moe_k$|top_?k_experts|moe_top_?k$|^top_k$", 2),
    (r"zero_expert|^(n_group|num_expert_group|n_groups|mamba_n_groups)$|shared_experts?$", 2),
    (r"experts$", 8),
    (r"shared.*(intermediate|ffn)", 96),
    (r"(moe|expert).*(intermediate|ffn_hidden)|moe_latent", 64),
    (r"intermediate_size|ffn_hidden_size|ffn_dim|ff_dim|^d_ff|^n_inner|mlp_dim|^fc_hidden", 128),
    (r"^q_lora_rank", 48),
    (r"lora_rank$|laurel_rank|hidden_size_per_layer", 32),
    (r"^(mamba_)?chunk_size$", 16),
    (r"index_topk$", 16),
)
WINDOWS = re.compile(r"^(sliding_window(_size)?|attention_window_size|attention_chunk_size)$")
# Matches the keys of nested config sections. The names not ending in "config" are NeMo's.
_SECTION = re.compile(r"(?<!per_layer_)config$|^(encoder|transf_decoder|config_dict|head)$")
_COUNTS = re.compile(r"vocab_size|^num_classes$|expert|top_?k|moe_k$|^n_group$|moe_intermediate")
_DROPPED = re.compile(rf"quantiz|^_name_or_path$|dtype$|^_attn_impl|{OUTPUT_SWITCHES}")
_TOKEN = re.compile(r"token_(id|index)s?$")


class _UnchangedIds(dict[int, int]):
    def setdefault(self, key: int, default: int = 0, /) -> int:
        return key


def shrink_config(
    config: dict[str, Any],
    defaults: dict[str, Any],
    *,
    gently: bool = False,
    keeps_ids: bool = False,
) -> tuple[dict[str, Any], dict[int, int]]:
    """Shrink a config to its twin's, and map the special token ids into the small vocabulary.

    ``defaults`` fill in absent sizes. ``gently`` keeps every width and head count, for a model
    whose sizes depend on each other in unknown ways. ``keeps_ids`` leaves the token ids unchanged,
    for a twin that uses the real tokenizer.
    """
    ids = _UnchangedIds() if keeps_ids else dict[int, int]()
    text = value_at(config, text_section(config))
    stated = (defaults.get("text_config") or defaults) | text
    width = next((stated[key] for key in _HIDDEN if type(stated.get(key)) is int), 0)
    widths = {} if gently else _widths_of_towers(config) | {width: _hidden(stated, width)}
    small = _section(config, defaults, widths, ids)
    if text is not config:  # some runtimes override the text size with a top-level default
        small["vocab_size"] = value_at(small, text_section(small)).get("vocab_size", VOCABULARY)
    return small, ids


def _widths_of_towers(config: dict[str, Any]) -> dict[int, int]:
    """Map each section's hidden size to the twin's, since another section may repeat that size."""
    sections = (v for k, v in config.items() if isinstance(v, dict) and _SECTION.search(k))
    return {
        section["hidden_size"]: _hidden(section, section["hidden_size"])
        for section in sections
        if type(section.get("hidden_size")) is int and _heads(section)
    }


def _section(
    stated: dict[str, Any], defaults: dict[str, Any], widths: dict[int, int], ids: dict[int, int]
) -> dict[str, Any]:
    """Shrink one section of a config, such as the text model's or a tower's.

    ``widths`` maps real hidden sizes to the twin's. If it is empty, all widths are kept.
    """
    known = {key: value for key, value in (defaults | stated).items() if not _DROPPED.search(key)}
    small = with_few_layers(known)
    key = next((key for key in _HIDDEN[::-1] if type(known.get(key)) is int), None)
    own = (
        widths | {known[key]: _hidden(known, known[key])}
        if key and widths and known[key] not in widths
        else widths
    )
    for key, value in small.items():
        if isinstance(value, dict) and _SECTION.search(key):
            default = defaults.get(key)
            small[key] = _section(
                stated.get(key) or {}, default if isinstance(default, dict) else {}, widths, ids
            )
            if key == "vision_config" and widths and (heads := _heads(small[key])):
                # Set both names, since a runtime may read the absent one, whose default fits only
                # the full-size tower.
                small[key] = dict.fromkeys(("num_attention_heads", "num_heads"), heads) | small[key]
        elif key.endswith("configs") and isinstance(value, list) and widths:
            small[key] = [_grouped_by_two(block) for block in value]
        elif _TOKEN.search(key):
            small[key] = _each(
                value,
                lambda i: ids.setdefault(i, VOCABULARY - 1 - len(ids)) if i >= VOCABULARY else i,
            )
        elif widths or WINDOWS.search(key) or _COUNTS.search(key):
            small[key] = _each(value, lambda size, key=key: min(size, _size(key, size, known, own)))
    _keep_routing(known, small)
    if (
        "index_n_heads" in small
    ):  # with fewer heads many keys score 0, and libraries break ties differently
        small["index_n_heads"] = 16
    if widths:
        _keep_formulas(known, small)
    # A default is written out only where the twin needs another value.
    return {k: v for k, v in small.items() if k in stated or (v != known[k] and v != {})}


def _grouped_by_two(block: Any) -> Any:
    """Cap every `*in_group*` value in a per-block config at 2."""
    if not isinstance(block, dict):
        return block
    return {k: v and min(v, 2) if "in_group" in k else _grouped_by_two(v) for k, v in block.items()}


def _each(value: Any, change: Any) -> Any:
    """Apply ``change`` to a positive integer, or to each one in a nested list."""
    if isinstance(value, list):
        return [_each(item, change) for item in value]
    if isinstance(value, float) and value > 3e38:  # a bound that float32 cannot hold
        return math.inf
    return change(value) if type(value) is int and value > 0 else value


def _heads(config: dict[str, Any]) -> int | None:
    counts = next((config[key] for key in _HEADS if config.get(key)), None)
    return counts if type(counts) is int else None


def _hidden(config: dict[str, Any], width: int) -> int:
    """Choose the twin's hidden size: up to four heads of the real head dimension.

    If the head dimension is independent of the hidden size, the size is just capped at 256.
    """
    heads, head = _heads(config), config.get("head_dim")
    if (
        not heads
        or width % heads
        or config.get("kv_lora_rank")
        or head not in (None, width // heads)
    ):
        return min(width, 256)
    return width // heads * min(heads, 4)


def _size(key: str, size: int, config: dict[str, Any], widths: dict[int, int]) -> int:
    """Return the twin's value for one integer config key."""
    if WINDOWS.search(key):
        return WINDOW if size < config.get("max_position_embeddings", math.inf) else size
    for pattern, small in _SIZES:
        if re.search(pattern, key):
            return small
    if _GROUPS.search(key):
        prefix = key.partition("num")[0]
        family = (f"{prefix}num_value_heads", f"{prefix}num_attention_heads")
        heads = next((config[name] for name in family if config.get(name)), _heads(config))
        few = min(heads, 4) if type(heads) is int else 4
        return few if size == heads else 2 if few == 4 else 1
    if re.search(r"heads?$|_heads_per_layer$", key) and not re.search(r"d_head|dim", key):
        return 4
    if key in _HIDDEN or (
        re.search(r"hidden_size|dim|width|n_embd|d_model", key) and "head" not in key
    ):
        return widths.get(size, size)
    return size


def _keep_formulas(old: dict[str, Any], new: dict[str, Any]) -> None:
    """Recompute the twin's sizes that are products of others in the real model."""

    def first(*keys: str) -> str | None:
        return next((key for key in keys if type(old.get(key)) is int), None)

    hidden, expand = first(*_HIDDEN), first("mamba_expand", "expand")
    heads = first("mamba_n_heads", "mamba_num_heads", "num_heads")
    head = first("mamba_d_head", "mamba_head_dim", "head_dim")
    if hidden and old.get("intermediate_size") == 4 * old[hidden]:  # some runtimes assume 4x
        new["intermediate_size"] = 4 * new[hidden]
    if hidden and "vision_output_dim" in old:  # last plus intermediate layers' outputs
        new["vision_output_dim"] = new[hidden] * (
            1 + len(new.get("intermediate_layers_indices", ()))
        )
    if hidden and expand:
        inner = old[hidden] * old[expand]
        if old.get("intermediate_size") == inner and not _heads(old):
            new["intermediate_size"] = new[hidden] * new[expand]
        if heads and head and old[heads] * old[head] == inner:
            new[heads] = new[hidden] * new[expand] // new[head]
    if heads and head and old.get("mamba_d_ssm"):
        new["mamba_d_ssm"] = new[heads] * new[head]
    if old.get("shared_intermediate_size", 0) == old.get("intermediate_size"):
        new["shared_intermediate_size"] = new["intermediate_size"]
    groups = {k: v for k, v in old.items() if k.endswith("key_value_heads") and type(v) is int}
    new |= {key: 1 for key, count in groups.items() if count < max(groups.values())}


def _keep_routing(old: dict[str, Any], new: dict[str, Any]) -> None:
    """Set the twin's `topk_group`: all expert groups if the real model uses all, else one."""
    key = next((key for key in ("n_group", "num_expert_group") if type(old.get(key)) is int), None)
    if key and type(old.get("topk_group")) is int:
        new["topk_group"] = new[key] if old["topk_group"] >= old[key] else 1


def with_window(config: dict[str, Any], size: int) -> dict[str, Any]:
    """Return a twin's config with each shrunken attention window widened to ``size``."""

    def widened(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return with_window(value, size)
        return max(size, WINDOW) if WINDOWS.search(key) and value == WINDOW else value

    return {key: widened(key, value) for key, value in config.items()}


def ordinary_ids(config: dict[str, Any], count: int) -> list[int]:
    """Pick ``count`` varied token ids to which the config gives no special role."""
    text = value_at(config, text_section(config))
    roles = [v for part in (config, text) for key, v in part.items() if _TOKEN.search(key)]
    special = {i for role in roles for i in (role if isinstance(role, list) else [role])}
    # MLX does not bounds-check indices, so an id past the embedding would read arbitrary memory.
    size = min(VOCABULARY - 64, *(text.get(key) or VOCABULARY for key in _VOCABULARIES))
    plain = [i for i in range(size) if i not in special]
    return [plain[(37 * position + 11) % len(plain)] for position in range(count)]
