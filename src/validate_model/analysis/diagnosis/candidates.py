"""Generate candidate edits that might fix a failed load, likeliest first."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from validate_model.analysis.diagnosis import expert_layouts, tensor_names
from validate_model.analysis.diagnosis.causes import Candidate
from validate_model.analysis.diagnosis.missing_keys import supplied_keys
from validate_model.analysis.repo.key_names import (
    config_entries,
    text_section,
)
from validate_model.schema import limits
from validate_model.schema.config_reading import plain_meaning
from validate_model.schema.key_aliases import ALIASES
from validate_model.schema.problems import REMOVE, KeyPath, value_at
from validate_model.worker.protocol import Failure, Job, LazyLoad, Meaning, Mismatch

_NOT_A_SIZE = re.compile(r"token_i|theta|pretraining|window|^bits$|group_size|context|seq_len")
_LIKELIEST_SIZE_KEYS = (
    "num_key_value_heads",
    "intermediate_size",
    "vocab_size",
    "hidden_size",
    "head_dim",
)
_WIDTHS = {n for key in _LIKELIEST_SIZE_KEYS[1:4] for n in (key, *ALIASES[key].exact)}
# transformers 5 renames these layer types on saving; older model classes know the first names.
_OLDER_LAYER_TYPES = {"linear_attention": "mamba", "full_attention": "attention"}
_SIZE = re.compile(r"(intermediate|state)_size$|head_dim$|key_value_heads$|^num_(local_)?experts$")
_IDENTITY_KEYS = ("model_type", "architectures", "transformers_version", "auto_map")


def candidates(job: Job, attempt: LazyLoad, meaning: Meaning | None) -> Iterator[Candidate]:
    """Yield the edits that might fix a failed load, likeliest first."""
    if attempt.failure and not attempt.mismatches:
        yield from _for_failure(job, attempt, attempt.failure, meaning)
        return
    yield from _quantization(job, attempt.mismatches)
    yield from tensor_names.by_known_names(job, meaning)
    yield from tensor_names.from_mismatches(job, attempt.mismatches)
    yield from expert_layouts.rearranged(job, attempt.mismatches)
    if any(m.kind == "shape" and len(m.expected) == 3 for m in attempt.mismatches):
        yield from expert_layouts.transposed(job)
    if any(m.kind in ("missing", "unexpected") for m in attempt.mismatches):
        yield from _counts(job, attempt)
        yield from _flags(job, attempt)
        yield from _optional_sizes(job, attempt)
    yield from _sizes(job, attempt)
    yield from _retyped(job.config)
    yield from _impossible_sizes(job)


def _settings(job: Job, attempt: LazyLoad) -> dict[KeyPath, Any]:
    """The config's values, and the runtime's defaults for the keys that the config lacks."""
    section = text_section(job.config)
    stated = {path: value for path, value in config_entries(job.config) if value is not None}
    defaults = {(*section, key): value for key, value in attempt.settings.items()}
    # Drop the keys that the runtime has no field for, since they cannot be the cause.
    return {
        path: value
        for path, value in (defaults | stated).items()
        if path[:-1] != section or path in defaults or not defaults
    }


def _integers(job: Job, attempt: LazyLoad) -> dict[KeyPath, int]:
    """Return the integer settings that may be tensor sizes, likeliest culprits first."""
    found = {
        path: value
        for path, value in _settings(job, attempt).items()
        if type(value) is int and not _NOT_A_SIZE.search(path[-1]) and "quantization" not in path[0]
    }
    ranks = {key: rank for rank, key in enumerate(_LIKELIEST_SIZE_KEYS)}
    return dict(sorted(found.items(), key=lambda item: ranks.get(item[0][-1], len(ranks))))


def _resized(job: Job, path: KeyPath, old: int, new: int, *, directed: bool = False) -> Candidate:
    """Make the edit that changes a size; a new layer count also resizes per-layer lists."""
    changes: dict[KeyPath, Any] = {path: new}
    if "layer" in path[-1]:
        for key, value in value_at(job.config, path[:-1], {}).items():
            if isinstance(value, list) and len(value) == old > 0:
                changes[(*path[:-1], key)] = (value * new)[:new]
    return Candidate("size", changes, directed=directed)


def _sizes(job: Job, attempt: LazyLoad) -> Iterator[Candidate]:
    """Yield edits to config sizes that would turn the expected shapes into the stored ones."""
    pairs = Counter(
        (wanted, found)
        for m in attempt.mismatches
        if m.kind in ("shape", "packing") and len(m.expected) == len(m.found)
        if sorted(m.expected) != sorted(m.found)  # a transposed tensor says nothing about sizes
        for wanted, found in zip(m.expected, m.found, strict=True)
        if wanted != found and wanted > 0
    )
    common = [pair for pair, _ in pairs.most_common(6)]
    integers = _integers(job, attempt)
    scaled = [
        (wanted != value, path, value, value * found // wanted)
        for path, value in integers.items()
        for wanted, found in common
        if value > 0 and wanted % value == 0 and value * found % wanted == 0
    ]
    for _, path, old, new in sorted(scaled, key=lambda guess: guess[0]):
        yield _resized(job, path, old, new)
    # A fused projection (such as QKV) changes by a multiple of the change in the config value.
    section = text_section(job.config)
    heads, hidden = (
        integers.get((*section, key)) for key in ("num_attention_heads", "hidden_size")
    )
    head = integers.get((*section, "head_dim")) or (hidden // heads if heads and hidden else 1)
    if heads and (*section, "head_dim") not in integers and "head_dim" in attempt.settings:
        for wanted, found in common[:2]:
            yield Candidate("size", {(*section, "head_dim"): head * found // wanted})
    for wanted, found in common[:2]:
        for step in dict.fromkeys((2 * head, head, 1, 2)):
            for path, value in integers.items():
                new = value + (found - wanted) // (step or 1)
                per_head = "head" in path[-1] and "dim" not in path[-1]
                if step and (found - wanted) % step == 0 and new > 0 and per_head == (step > 2):
                    yield _resized(job, path, value, new)


def _impossible_sizes(job: Job) -> Iterator[Candidate]:
    """Yield replacements, such as the tensors' dimensions, for each invalid config size.

    A size is invalid if it is not a positive integer, or is a head count that does not divide the
    hidden size.
    """
    section = text_section(job.config)
    stated = value_at(job.config, section)
    widths = Counter(size for tensor in (job.tensors or {}).values() for size in tensor.shape)
    hidden, groups = stated.get("hidden_size"), stated.get("num_key_value_heads")
    if job.tensors:
        for key, value in stated.items():
            possible = type(value) is int and value > 0
            # Require `num_key_value_heads`, since without it many head counts fit the same shapes.
            if key == "num_attention_heads" and type(hidden) is int and type(groups) is int:
                if not possible or hidden % value:
                    counts = (n for n in range(1, 257) if hidden % n == 0)
                    yield from (Candidate("size", {(*section, key): n}) for n in counts)
            elif (
                not possible
                and not isinstance(value, list)
                and (key in _WIDTHS or (value is not None and _SIZE.search(key)))
            ):
                sizes = (*(size for size, _ in widths.most_common(8)), 1, 2, 4, 8, 16, 32, 64, 128)
                yield from (Candidate("size", {(*section, key): size}) for size in sizes)


def _blind_sizes(job: Job, attempt: LazyLoad) -> Iterator[Candidate]:
    """Yield guesses at sizes, for when ``sanitize`` fails before any shape is compared."""
    sizes = {
        p: v
        for p, v in _integers(job, attempt).items()
        if re.search("dim|size|rank|heads|_d_", p[-1])
    }
    for path, value in sizes.items():
        yield from (_resized(job, path, value, new) for new in (value // 2, value * 2) if new > 0)
    for path, value in sizes.items():
        yield from (
            _resized(job, path, value, new)
            for new in set(sizes.values())
            if value / 8 < new < value * 8
        )


def _optional_sizes(job: Job, attempt: LazyLoad) -> Iterator[Candidate]:
    """Yield edits that set or unset a `*_rank` key, which adds or removes low-rank tensors."""
    section = text_section(job.config)
    widths = Counter(size for m in attempt.mismatches if m.kind == "unexpected" for size in m.found)
    for key in (key for key in attempt.settings if key.endswith("_rank")):
        values: list[int | None] = [size for size, _ in widths.most_common(4)]
        for value in values if attempt.settings[key] is None else [None]:
            yield Candidate("size", {(*section, key): value})


def _counts(job: Job, attempt: LazyLoad, about: str = "") -> Iterator[Candidate]:
    """Yield edits that set the counts of layers and experts to what the tensor names show."""
    seen: dict[str, set[int]] = defaultdict(set)
    for name in job.tensors or ():
        for container, number in re.findall(r"([A-Za-z_]+)\.(\d{1,5})(?=\.)", name):
            seen[container].add(int(number))
    integers = _integers(job, attempt)
    for container, numbers in seen.items():
        topic = "expert" if "expert" in container else "layer|depth|block"
        keys = [path for path in integers if re.search(topic, path[-1]) and "size" not in path[-1]]
        for path in sorted(
            keys, key=lambda path: bool(re.search("per_tok|shared|dense", path[-1]))
        ):
            if integers[path] != (count := max(numbers) + 1) and count <= limits.EXPERTS:
                yield _resized(
                    job,
                    path,
                    integers[path],
                    count,
                    directed=topic in about
                    and path == keys[0]
                    and not re.search("per_tok|shared", path[-1]),
                )
    # Shift the counts that tensor names do not show, such as the number of dense layers before the
    # MoE layers, by the number of mismatched layers.
    layers = [int(n) for m in attempt.mismatches for n in re.findall(r"\.(\d{1,5})\.", m.name)[:1]]
    for path in (path for path in integers if re.search("dense|shared|start", path[-1])):
        if layers:
            for step in (len(set(layers)), -len(set(layers))):
                if integers[path] + step >= 0:
                    yield Candidate("size", {path: integers[path] + step})


def _flags(job: Job, attempt: LazyLoad) -> Iterator[Candidate]:
    """Return edits that each flip one boolean, those named like a mismatched tensor first."""
    names = " ".join(
        {m.name.translate(str.maketrans("", "", "0123456789")) for m in attempt.mismatches}
    )
    names += (" tie" if "lm_head" in names else "") + (" attention" if "attn" in names else "")
    flags = [
        (path, value) for path, value in _settings(job, attempt).items() if type(value) is bool
    ]
    flags.sort(key=lambda flag: -sum(word in names for word in flag[0][-1].split("_")))
    return (Candidate("flag", {path: not value}) for path, value in flags)


def _quantization(job: Job, mismatches: tuple[Mismatch, ...]) -> Iterator[Candidate]:
    """Yield edits that remove wrong per-layer quantization entries, or add a missing block."""
    block = job.config.get("quantization")
    if isinstance(block, dict):
        layers = dict.fromkeys(m.name.rpartition(".")[0] for m in mismatches)
        if wrong := [("quantization", layer) for layer in layers if layer in block]:
            yield Candidate("quantization", dict.fromkeys(wrong, REMOVE))
    elif any(m.name.endswith(".scales") for m in mismatches):
        yield from _fresh_block(job)


def _whole_block(job: Job) -> Iterator[Candidate]:
    """Yield edits that replace or remove a quantization block which cannot be read."""
    stated = [(key,) for key in ("quantization", "quantization_config") if key in job.config]
    if stated and job.tensors:
        yield from _fresh_block(job)
        yield Candidate("quantization", dict.fromkeys(stated, REMOVE))


def _fresh_block(job: Job) -> Iterator[Candidate]:
    """Yield default 4-bit and 8-bit quantization blocks, if any tensor is quantized."""
    if any(name.endswith(".scales") for name in job.tensors or ()):
        for bits in (4, 8):
            yield Candidate("quantization", {("quantization",): {"group_size": 64, "bits": bits}})


def _retyped(config: dict[str, Any]) -> Iterator[Candidate]:
    """Yield edits that rewrite a value in the type or spelling that a runtime may expect."""
    for path, value in config_entries(config):
        is_whole = isinstance(value, float) and not re.search(
            "theta|factor|scal|drop|mult|eps", path[-1]
        )
        plain = plain_meaning(value) if is_whole or isinstance(value, str) else None
        if isinstance(value, list) and value and value == value[:1] * len(value):
            plain = value[0] if isinstance(value[0], int | float) else None
        if path[-1] == "layer_types" and isinstance(value, list) and "linear_attention" in value:
            yield Candidate("retyped", {path: [_OLDER_LAYER_TYPES.get(str(v), v) for v in value]})
        if plain is not None and path[-1] not in _IDENTITY_KEYS:
            yield Candidate("retyped", {path: plain}, directed=not isinstance(value, list))


def _for_failure(
    job: Job, attempt: LazyLoad, failure: Failure, meaning: Meaning | None
) -> Iterator[Candidate]:
    """Yield edits for a load that raised an exception without any tensor mismatch."""
    if failure.phase == "convert" or "quant" in " ".join((*failure.words, failure.message)):
        yield from _whole_block(job)
    yield from supplied_keys(job, failure, meaning)
    yield from _retyped(job.config)
    if failure.phase == "convert" and job.tensors:
        yield from _counts(job, attempt, about=failure.message)
        yield from tensor_names.leading(job)
        yield from expert_layouts.transposed(job)
        yield from _blind_sizes(job, attempt)
    if failure.required_keys and failure.kind == "TypeError":
        return
    yield from _impossible_sizes(job)
    order = {word: rank for rank, word in enumerate(failure.words)}
    entries = [
        (p, v)
        for p, v in config_entries(job.config)
        if p[-1] not in _IDENTITY_KEYS and p != text_section(job.config)
    ]
    entries.sort(key=lambda entry: min(order.get(key, len(order)) for key in entry[0]))
    defaults = meaning.defaults if meaning else {}
    for path, value in entries:
        usual = defaults.get(path[-1])
        if attempt.settings and len(path) == 1 and path[0] not in (*attempt.settings, *order):
            continue
        yield Candidate("refused", {path: REMOVE})
        if (
            isinstance(usual, int | float | str)
            and usual != value
            and not re.search("layers?$", path[-1])
        ):
            yield Candidate("refused", {path: usual})
