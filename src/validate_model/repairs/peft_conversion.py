"""Convert a PEFT adapter to mlx-lm's format or, if that is impossible, merge it into its base."""

import json
import re
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from validate_model.analysis.diagnosis.causes import LoadResult
from validate_model.analysis.repo.peft_layout import PeftAdapter, counterparts, read_peft
from validate_model.analysis.repo.weight_files import WeightFiles
from validate_model.loaders.rewriting import TensorSource, computed, values
from validate_model.loaders.targets import Target
from validate_model.repairs.expert_merging import is_stack
from validate_model.repairs.merging import merged
from validate_model.repairs.pending_repo import PendingRepo
from validate_model.runtimes.registry import Runtime
from validate_model.schema.evidence import Evidence
from validate_model.schema.phrasing import quote_names
from validate_model.schema.snapshot import (
    ADAPTER_CONFIG,
    CHAT_TEMPLATE,
    MLX_ADAPTER,
    PEFT_ADAPTER,
    TOKENIZER,
    TOKENIZER_CONFIG,
    Snapshot,
)

_CONVERTIBLE_TENSOR_ROLES = {
    "lora_A",
    "lora_B",
    "lora_embedding_A",
    "lora_embedding_B",
    "lora_magnitude_vector",
}


def converted(
    adapter: PendingRepo, base: Evidence, modules: Collection[str]
) -> tuple[PendingRepo, str]:
    """Convert a PEFT adapter for the runtime, or merge it, and say in words which was done.

    ``modules`` are the paths of the modules in the runtime's base model.
    """
    target, tensors = base[Target], adapter.snapshot.headers[PEFT_ADAPTER].tensors
    peft = read_peft(adapter.snapshot.json(ADAPTER_CONFIG), tensors)
    paths = dict(zip(peft.parts, map(counterparts(modules), peft.parts), strict=True))
    if reason := _reason_to_merge(peft, paths, adapter.snapshot, base):
        files = base.get(WeightFiles) or WeightFiles()
        pending = merged(PendingRepo.of(target).without(files.leftovers), files.names, adapter)
        return pending, f"merge it into {target.snapshot.name}, since {reason}"
    name = str(target.location) if isinstance(target.location, Path) else target.snapshot.name
    done = f"convert it to an adapter of {len(paths):,} modules for {base[Runtime].name}"
    if any(name in adapter.snapshot.sizes for name in (CHAT_TEMPLATE, TOKENIZER_CONFIG)):
        done += ", which takes the tokenizer and the template from the base"
    return _convert_to_mlx_adapter(adapter, peft, paths, name), done


def _reason_to_merge(
    peft: PeftAdapter, paths: dict[str, str | None], snapshot: Snapshot, base: Evidence
) -> str | None:
    load, roles = base.get(LoadResult), {role for parts in peft.parts.values() for role in parts}
    if peft.whole:
        return f"it replaces {quote_names(peft.whole, 2)}"
    if added := _added_tokens(snapshot) - _added_tokens(base[Target].snapshot):
        return f"it adds {quote_names(sorted(added), 2)} to the vocabulary"
    if any(map(is_stack, peft.parts)):
        return "the runtime cannot adapt a stack of experts as PEFT does"
    # A quantized base cannot be merged into, so there the adapter is converted even though its own
    # chat template or EOS token is lost.
    pairs = zip(
        _template_and_eos_token(snapshot),
        _template_and_eos_token(base[Target].snapshot),
        strict=True,
    )
    if any(own and own != usual for own, usual in pairs) and not (load and load.attempt.quantized):
        return "it has a template or an EOS token of its own"
    if (
        not roles <= _CONVERTIBLE_TENSOR_ROLES
        or {"lora_embedding_A", "lora_magnitude_vector"} <= roles
    ):
        return "the runtime lacks its method"
    if load is None or not load.works:
        return "the base needs a repair too"
    if absent := [module for module, path in paths.items() if path is None]:
        return f"the runtime has no module like `{absent[0]}`"
    if "lora_embedding_A" in roles and not load.attempt.has_head:
        return "the runtime would adapt the tied head along with the embedding"
    changed = {f"{path}.weight" for path in paths.values()} & set(load.attempt.converted)
    if changed and not peft.settings.get("fan_in_fan_out"):
        return f"the runtime rearranges `{min(changed)}` as it loads it"
    return None


def _template_and_eos_token(snapshot: Snapshot) -> tuple[object, object]:
    settings = snapshot.json(TOKENIZER_CONFIG)
    file, eos = snapshot.contents.get(CHAT_TEMPLATE), settings.get("eos_token")
    template = file.decode(errors="replace") if file else settings.get("chat_template")
    words = template.split() if isinstance(template, str) else None
    return words, eos.get("content") if isinstance(eos, dict) else eos


def _added_tokens(snapshot: Snapshot) -> set[str]:
    decoder = snapshot.json(TOKENIZER_CONFIG).get("added_tokens_decoder") or {}
    entries = [*(snapshot.json(TOKENIZER).get("added_tokens") or ()), *decoder.values()]
    return {str(entry.get("content")) for entry in entries if isinstance(entry, dict)}


def _convert_to_mlx_adapter(
    adapter: PendingRepo, peft: PeftAdapter, paths: dict[str, Any], base: str
) -> PendingRepo:
    """Rewrite a PEFT adapter's tensors and config in mlx-lm's layout.

    mlx-lm has one rank and one scale for all modules. So lower ranks are padded with zeros, and
    each module's own scale is folded into its ``lora_b``.
    """
    stored, tensors = adapter.tensors(PEFT_ADAPTER), {}
    downs = {m: stored[r.get("lora_A") or r["lora_embedding_A"]] for m, r in peft.parts.items()}
    rank = max(down.tensor.shape[0] for down in downs.values())
    scale = max(map(peft.scale, peft.parts))

    def padded(source: TensorSource, axis: int, factor: float) -> TensorSource:
        shape = list(source.tensor.shape[::-1])
        widths = [(0, (rank - size) * (n == axis)) for n, size in enumerate(shape)]
        shape[axis] = rank
        return computed("F32", tuple(shape), lambda: np.pad(values(source).T * factor, widths))

    for module, roles in peft.parts.items():
        up, path = stored[roles.get("lora_B") or roles["lora_embedding_B"]], paths[module]
        tensors[f"{path}.lora_a"] = padded(downs[module], 1, 1)
        tensors[f"{path}.lora_b"] = padded(up, 0, peft.scale(module) / (scale or 1))
        if magnitude := stored.get(roles.get("lora_magnitude_vector", "")):
            tensors[f"{path}.m"] = computed(
                "F32", magnitude.tensor.shape, partial(values, magnitude)
            )
    layers = {number for path in paths.values() for number in re.findall(r"\.(\d+)\.", path)[:1]}
    settings = {
        "model": base,
        "fine_tune_type": "dora" if peft.settings.get("use_dora") else "lora",
        # Each entry of `keys` is a full module path, so this layer count leaves none of them out.
        "num_layers": len(layers),
        "lora_parameters": {
            "rank": rank,
            "scale": scale,
            "dropout": 0.0,
            "keys": sorted(paths.values()),
        },
    }
    pending = adapter.without([PEFT_ADAPTER]).with_weights({MLX_ADAPTER: tensors})
    return pending.with_contents({ADAPTER_CONFIG: json.dumps(settings, indent=2).encode() + b"\n"})
