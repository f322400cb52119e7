"""Decide which edits are safe enough for ``--fix``."""

import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from validate_model.analysis.diagnosis.causes import Cause, Diagnosis
from validate_model.analysis.repo.key_names import is_inert, is_rope_key, other_names
from validate_model.analysis.workers import Workers
from validate_model.schema.config_reading import parse_values
from validate_model.schema.problems import REMOVE, KeyPath, value_at, with_changes
from validate_model.schema.rope import BaseRope
from validate_model.schema.rotary import intended_rotation
from validate_model.worker.protocol import Meaning, Tensor
from validate_model.worker.protocol.towers import is_of_a_tower

Changes = dict[KeyPath, Any]


def is_certain(workers: Workers, cause: Cause, found: Diagnosis, meaning: Meaning | None) -> bool:
    """Whether an edit only makes explicit what the config means, and overrides no stated value."""
    candidate = cause.candidate
    if candidate.kind == "quantization":
        # Removing a quantization block left over in a dequantized repo loses no information.
        is_removal = all(len(p) == 1 and v is REMOVE for p, v in candidate.changes.items())
        return is_removal and found.attempt.clean and holds_only_floats(found.job.tensors or {})
    fills_gap = all(value_at(cause.config, path) is None for path in candidate.changes)
    respells = candidate.kind in ("missing-key", "retyped")
    if not (respells or (candidate.kind in ("size", "flag") and fills_gap)):
        return False
    # An edit that still leaves the model broken may rest on a wrong diagnosis.
    if not found.attempt.clean:
        return False
    # Treat an added head count as a guess: transformers has a default for it, and a wrong head
    # count often fits the tensor shapes anyway.
    heads = (path for path in candidate.changes if re.search("heads?$", path[-1]) and fills_gap)
    unattested = (
        path
        for path, value in candidate.changes.items()
        if candidate.kind != "retyped"
        and not is_attested(path, value, cause.config, meaning, found.attempt.settings)
    )
    guesses = dict.fromkeys((*candidate.guessed, *heads, *unattested))
    if not all(_is_settled(workers, path, found) for path in guesses):
        return False
    return keeps_meaning(workers, meaning, cause.config, candidate.changes)


def holds_only_floats(tensors: dict[str, Tensor]) -> bool:
    """Whether a checkpoint has tensors, and none that is packed or has a scale of its own."""
    packed = ("F8_E4M3", "I8", "U8", "U32", "I32")
    return bool(tensors) and not any(
        tensor.dtype in packed or re.search(r"\.(scales|weight_scale\w*)$", name)
        for name, tensor in tensors.items()
    )


def is_attested(
    path: KeyPath,
    value: Any,
    config: dict[str, Any],
    meaning: Meaning | None,
    fields: Collection[str],
) -> bool:
    """Whether a value is stated in the config, or is transformers' default for a key it reads.

    ``fields`` are the runtime's own settings. A value that does not affect the output is accepted
    without such support.
    """
    key = path[-1]
    names = [key, *other_names(key, fields)]
    if value == config or any(value in stated_values(config, name) for name in names):
        return True
    if meaning is None:
        return False
    if any(map(is_rope_key, path)) and "rope_parameters" in meaning.used:
        return True  # `keeps_meaning` compares the resulting rope frequencies
    if value is None or (is_inert(key) and not is_rope_key(key)):
        return True
    read = meaning.used & meaning.defaults.keys()
    return any(name in read and meaning.values.get(name) == value for name in names)


def _is_settled(workers: Workers, path: KeyPath, found: Diagnosis) -> bool:
    """Whether the tensors allow no other value for a key, or its value has no effect."""
    value = value_at(found.job.config, path)
    is_size = isinstance(value, int)
    for other in _other_values(value):
        config = with_changes(found.job.config, {path: other})
        after = workers.worker.lazy_load(replace(found.job, config=config))
        has_effect = after.behaviour != found.attempt.behaviour
        if has_effect and (after.clean or not (is_size or after.mismatches)):
            return False
    return True


def _other_values(value: Any) -> list[Any]:
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int):
        return sorted({value + 1, value * 2, value // 2} - {value})
    return [value * 2 + 1e-3] if isinstance(value, float) else [None]


def keeps_meaning(
    workers: Workers, meaning: Meaning | None, config: dict[str, Any], changes: Changes
) -> bool:
    """Whether transformers reads the config after these changes as it did before."""
    if any(_loses_stated_value(config, path, value) for path, value in changes.items()):
        return False
    after = workers.transformers.meaning(with_changes(config, changes))
    if meaning is None or after is None:
        return False
    if "rope_parameters" in meaning.used and _ropes(meaning) != _ropes(after):
        return False
    stated = {key: value for key, value in meaning.values.items() if value is not None}
    read = (key for key in stated if key in meaning.used and not is_rope_key(key))
    return all(stated[key] == after.values.get(key) for key in read)


def stated_values(document: dict[str, Any], key: str) -> list[Any]:
    """List each value that the author gave the language model under a key, at any depth."""
    found = [document[key]] if document.get(key) is not None else []
    for name, value in document.items():
        if isinstance(value, dict) and not is_of_a_tower(name):
            found += stated_values(value, key)
    return found


def _loses_stated_value(config: dict[str, Any], path: KeyPath, new: Any) -> bool:
    """Whether an edit would replace a stated value with one that appears nowhere in the config."""
    old = value_at(config, path)
    if isinstance(old, dict) and isinstance(new, dict):
        return any(_loses_stated_value(config, (*path, key), new.get(key)) for key in old)
    if isinstance(old, int | float) and not isinstance(old, bool):
        return old != new and new not in stated_values(config, path[-1])
    if isinstance(new, dict) and "rope_theta" in new and old is None:
        return _loses_stated_value(config, (*path, "rope_theta"), new["rope_theta"])
    if old is None and path[-1] == "rope_theta":
        bases = stated_values(config, "rope_theta")
        return bool(bases) and new not in bases
    return old is not None and new is None


def _ropes(meaning: Meaning) -> list[object]:
    """Describe each rope config by its frequencies, so that equivalent configs compare equal."""
    found: list[object] = []
    config = parse_values(meaning.values)
    context = stated if isinstance(stated := config.max_position_embeddings, int) else 1
    for _, rope in config._ropes():
        rotations = [
            intended_rotation(rope, 2 * _frequency_count(rope), length, context)
            for length in (1, 2**25)
        ]
        values = [f"{n:.9g}" for r in rotations if r for n in (*r.frequencies, r.amplitude)]
        found.append(
            (values or rope.model_dump(), rope.partial_rotary_factor or 1, rope.mrope_section)
        )
    return found


def _frequency_count(rope: BaseRope) -> int:
    return len(factors) if isinstance(factors := getattr(rope, "long_factor", None), list) else 32
