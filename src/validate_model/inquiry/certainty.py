"""Decide which edits are safe enough for ``--fix``."""

import json
from dataclasses import replace
from typing import Any

from validate_model.inquiry.case import Case
from validate_model.inquiry.spellings import is_rope_key
from validate_model.schema.causes import Cause, Diagnosis
from validate_model.schema.config import ModelConfig
from validate_model.schema.config_reading import read_config
from validate_model.schema.evidence import Meaning
from validate_model.schema.problems import KeyPath, changed, value_at

Changes = dict[KeyPath, Any]


def is_certain(case: Case, cause: Cause, found: Diagnosis, meaning: Meaning | None) -> bool:
    """Only edits that write out what the config means; a stated value is never overruled."""
    candidate = cause.candidate
    fills_gap = all(value_at(cause.config, path) is None for path in candidate.changes)
    respells = candidate.kind in ("missing-key", "retyped")
    if not (respells or (candidate.kind in ("size", "flag") and fills_gap)):
        return False
    if not all(_is_settled(case, path, found) for path in candidate.guessed):
        return False
    return keeps_meaning(case, meaning, cause.config, candidate.changes)


def _is_settled(case: Case, path: KeyPath, found: Diagnosis) -> bool:
    """A guess stands if the weights allow no other value, or if the value has no effect."""
    value = value_at(found.job.config, path)
    other = not value if isinstance(value, bool) else value + 1
    after = case.attempt(replace(found.job, config=changed(found.job.config, {path: other})))
    return found.attempt.clean and (not after.clean or after.behaviour == found.attempt.behaviour)


def keeps_meaning(
    case: Case, meaning: Meaning | None, config: dict[str, Any], changes: Changes
) -> bool:
    """A repair is certain only if transformers reads the config as it did before."""
    after: Meaning | None = case.ask("meaning.read", changed(config, changes))
    if meaning is None or after is None:
        return False
    if "rope_parameters" in meaning.used and _ropes(meaning) != _ropes(after):
        return False
    stated = {key: value for key, value in meaning.values.items() if value is not None}
    read = (key for key in stated if key in meaning.used and not is_rope_key(key))
    return all(stated[key] == after.values.get(key) for key in read)


def _ropes(meaning: Meaning) -> list[dict[str, Any]]:
    ropes = (rope.model_dump(exclude_none=True) for _, rope in parsed(meaning.values)._ropes())
    return [{"partial_rotary_factor": 1} | rope for rope in ropes]


def parsed(values: dict[str, Any]) -> ModelConfig:
    return read_config(json.dumps(values).encode()).config or ModelConfig()
