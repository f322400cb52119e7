"""Merge a PEFT adapter into its base model, keeping the adapter's own tokenizer files."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from validate_model.analysis.repo.key_names import text_section
from validate_model.analysis.repo.peft_layout import PeftAdapter, counterparts, read_peft
from validate_model.loaders.rewriting import TensorSource, computed, values
from validate_model.repairs.expert_merging import is_stack, merged_experts
from validate_model.repairs.pending_repo import PendingRepo
from validate_model.schema.config_reading import parse_values
from validate_model.schema.edits import AddFile, SetKeys
from validate_model.schema.errors import CannotCheck
from validate_model.schema.header import FLOAT_DTYPES
from validate_model.schema.snapshot import (
    ADAPTER_CONFIG,
    CHAT_TEMPLATE,
    CONFIG,
    PEFT_ADAPTER,
    TOKENIZER_CONFIG,
    matches_any,
)

_VOCABULARY_FILES = (
    "tokenizer.*",
    "vocab*",
    "merges.txt",
    "added_tokens.json",
    "*.model",
    "*.tiktoken",
)
_HEAD_WEIGHT = "lm_head.weight"


def merged(base: PendingRepo, shards: Sequence[str], adapter: PendingRepo) -> PendingRepo:
    """Merge a PEFT adapter into its base, as a pending repo."""
    stored = adapter.tensors(PEFT_ADAPTER)
    peft = read_peft(
        adapter.snapshot.json(ADAPTER_CONFIG), {n: s.tensor for n, s in stored.items()}
    )
    config = base.snapshot.json(CONFIG)
    if not shards or config.get("quantization") or config.get("quantization_config"):
        raise CannotCheck(
            f"a merge needs unquantized safetensors, which {base.snapshot.name} lacks; "
            "name the original with --base"
        )
    held = {file: base.tensors(file) for file in shards}
    homes = {name: file for file, tensors in held.items() for name in tensors}
    old = {name: source for tensors in held.values() for name, source in tensors.items()}
    section = text_section(config)
    embedding = _find_embedding_name(old, parse_values(config).text.vocab_size)
    tied = embedding is not None and not any(name.endswith(_HEAD_WEIGHT) for name in old)
    if tied:
        old[_HEAD_WEIGHT], homes[_HEAD_WEIGHT] = old[str(embedding)], homes[str(embedding)]
    new, changes = _changed_tensors(peft, stored, old, str(embedding) if tied else None), {}
    if tied and _HEAD_WEIGHT in new:
        changes = {(*place, "tie_word_embeddings"): False for place in (section, ())}
    if embedding in new:
        changes[(*section, "vocab_size")] = new[embedding].tensor.shape[0]  # type: ignore[assignment]
    files = {file: dict(held[file]) for file in {homes[name] for name in new}}
    for name, source in new.items():
        files[homes[name]][name] = source
    pending = base.with_weights(files).with_index(shards).edited(SetKeys(changes), shards)
    return _with_adapter_files(pending, adapter)


def _find_embedding_name(tensors: dict[str, TensorSource], rows: Any) -> str | None:
    named = (
        n for n in tensors if re.search(r"(embed_tokens|wte|embed_in|embeddings?)\.weight$", n)
    )
    return next((name for name in named if rows in (None, tensors[name].tensor.shape[0])), None)


def _changed_tensors(
    peft: PeftAdapter,
    stored: dict[str, TensorSource],
    old: dict[str, TensorSource],
    tied_to: str | None,
) -> dict[str, TensorSource]:
    """Compute, lazily, each tensor of the base model that the adapter changes.

    A tied `lm_head` is included only if merging makes it differ from the embedding.
    """
    find = counterparts(old)

    def base_tensor_name(name: str) -> str:
        if (found := find(name)) is None or old[found].tensor.dtype not in FLOAT_DTYPES:
            raise CannotCheck(f"the base has no one tensor of floats for the adapter's `{name}`")
        return found

    new: dict[str, TensorSource] = {}
    apart = set()
    for name, key in peft.whole.items():
        dtype, shape = old[base_tensor_name(name)].tensor.dtype, stored[key].tensor.shape
        new[base_tensor_name(name)] = computed(dtype, shape, partial(values, stored[key]))
        apart |= (
            {base_tensor_name(name)} if peft.is_trained_apart(name.rpartition(".")[0]) else set()
        )
    before = old | new
    if tied_to in new and tied_to not in apart and _HEAD_WEIGHT not in apart:
        before[_HEAD_WEIGHT] = new[tied_to]
    new |= merged_experts(peft, stored, before, find)
    for module, roles in (pair for pair in peft.parts.items() if not is_stack(pair[0])):
        name, parts = (
            base_tensor_name(f"{module}.weight"),
            {role: stored[key] for role, key in roles.items()},
        )
        weight = before[name]
        compute = partial(_merged_weight, peft, module, weight, parts)
        new[name] = computed(weight.tensor.dtype, weight.tensor.shape, compute)
        if "trainable_tokens_delta" not in roles and not peft.settings.get("ensure_weight_tying"):
            apart.add(name)
        scales_rows = "ia3_l" in parts and parts["ia3_l"].tensor.shape[1] == 1
        if "bias" in parts or (scales_rows and find(f"{module}.bias")):
            bias = before[name := base_tensor_name(f"{module}.bias")]
            compute = partial(_merged_bias, peft.scale(module), bias, parts)
            new[name] = computed(*bias.tensor[:2], compute)
    if tied_to and apart.isdisjoint({tied_to, _HEAD_WEIGHT}):
        new.pop(_HEAD_WEIGHT, None)
    elif tied_to:
        new.setdefault(_HEAD_WEIGHT, before[_HEAD_WEIGHT])
    return new


def _merged_bias(scale: float, base: TensorSource, parts: dict[str, TensorSource]) -> np.ndarray:
    if "bias" in parts:
        return np.asarray(values(base) + scale * values(parts["bias"]))
    return np.asarray(values(base) * values(parts["ia3_l"])[:, 0])


def _merged_weight(
    peft: PeftAdapter, module: str, base: TensorSource, parts: dict[str, TensorSource]
) -> np.ndarray:
    weight, part = values(base), {role: values(source) for role, source in parts.items()}
    # GPT-2 stores its projections transposed, and PEFT treats every embedding as transposed too.
    turned = "lora_embedding_A" in part or (
        peft.settings.get("fan_in_fan_out") and not module.endswith(("lm_head", "wte"))
    )
    weight, scale = weight.T if turned else weight, np.float32(peft.scale(module))

    def full_matrix(name: str) -> np.ndarray:
        return part[name] if name in part else part[f"{name}_a"] @ part[f"{name}_b"]

    try:
        if "trainable_tokens_delta" in part:
            rows = peft.settings["trainable_token_indices"]
            if isinstance(rows, dict):
                rows = next((v for k, v in rows.items() if module.endswith(k)), None)
            weight[rows or []] = part["trainable_tokens_delta"]
        elif "ia3_l" in part:
            weight = weight * part["ia3_l"]
        elif "hada_w1_a" in part:
            weight = weight + scale * full_matrix("hada_w1") * full_matrix("hada_w2")
        elif any(role.startswith("lokr") for role in part):
            weight = weight + scale * np.kron(full_matrix("lokr_w1"), full_matrix("lokr_w2"))
        else:
            stem = "lora_" if "lora_A" in part else "lora_embedding_"
            weight = weight + scale * (part[f"{stem}B"] @ part[f"{stem}A"])
        if "lora_magnitude_vector" in part:
            weight *= (part["lora_magnitude_vector"] / np.linalg.norm(weight, axis=1))[:, None]
    except (ValueError, KeyError, IndexError) as error:
        raise CannotCheck(f"the adapter's `{module}` does not fit the base: {error}") from None
    return weight.T if turned else weight


def _with_adapter_files(model: PendingRepo, adapter: PendingRepo) -> PendingRepo:
    """Add the adapter's other files; its vocabulary or chat template replaces the base's."""
    # Some runtimes would load any weight file beside the config as part of the model.
    weights = (name for name in adapter.snapshot.headers if "/" not in name)
    own = adapter.without([ADAPTER_CONFIG, CONFIG, *weights])
    contents, replaced = own.snapshot.contents, []
    if any(matches_any(name, _VOCABULARY_FILES) for name in contents):
        replaced += [*_VOCABULARY_FILES, "special_tokens_map.json"]
    if CHAT_TEMPLATE in contents or own.snapshot.json(TOKENIZER_CONFIG).get("chat_template"):
        replaced += ["chat_template.*"]
    elif isinstance(template := model.snapshot.json(TOKENIZER_CONFIG).get("chat_template"), str):
        model = (
            model.edited(AddFile(CHAT_TEMPLATE, template), ())
            if TOKENIZER_CONFIG in contents
            else model
        )
    gone = [name for name in model.snapshot.sizes if matches_any(name, replaced)]
    model = model.without([*gone, *own.copied]).with_contents(contents)
    snapshot = replace(
        model.snapshot,
        sizes=model.snapshot.sizes | own.snapshot.sizes,
        headers=model.snapshot.headers | own.snapshot.headers,
    )
    read = (*model.read, *own.copied.values(), adapter.copied[PEFT_ADAPTER])
    return PendingRepo(snapshot, model.copied | own.copied, read, model.rewritten)
