"""Candidate edits that add the keys which a runtime requires and the config lacks."""

import re
from collections.abc import Iterator
from typing import Any

from validate_model.analysis.diagnosis.causes import Candidate
from validate_model.analysis.repo.key_names import (
    config_entries,
    lookup,
    rope_spellings,
    text_section,
)
from validate_model.schema.problems import KeyPath
from validate_model.worker.protocol import Failure, Job, Meaning


def supplied_keys(job: Job, failure: Failure, meaning: Meaning | None) -> Iterator[Candidate]:
    """Yield edits that add the runtime's required keys, with the values that the config implies."""
    if section_of(failure):
        return  # a tower lacks the keys, and the text model's values do not apply to it
    section = text_section(job.config)
    stated = {
        path[-1]: value for path, value in config_entries(job.config) if path[:-1] in ((), section)
    }
    values = stated | (meaning.values if meaning else {})
    wanted = list(failure.required_keys)
    if not wanted:
        # The error names no key, since a None default or a null fails only when it is used. So look
        # for unset keys among the words of the failure.
        wanted = [word for word in failure.words if stated.get(word) is None and values.get(word)]
    if failure.kind == "KeyError" or "rope" in failure.message.lower():
        yield from _inside_rope_blocks(job, wanted, values)
    if "NoneType" in failure.message and "rope_scaling" in failure.words:
        yield from _scaling_block(section, stated, values)
    found, guessed = _values_for(wanted, job, failure, values)
    for keys in dict.fromkeys((tuple(found), tuple(key for key in found if key not in guessed))):
        if not keys or any(found[key] is None for key in keys if key in guessed):
            continue
        for place in dict.fromkeys((section, ())):
            yield Candidate(
                "missing-key",
                {(*place, key): found[key] for key in keys},
                directed=bool(failure.required_keys),
                guessed=tuple((*place, key) for key in keys if key in guessed),
            )


def section_of(failure: Failure) -> str | None:
    """Return "vision_config" or "audio_config" if that section's class raised the failure."""
    found = re.match(r"(Vision|Audio)Config\.__init__", failure.message)
    return f"{found[1].lower()}_config" if found else None


def _inside_rope_blocks(job: Job, wanted: list[str], values: dict[str, Any]) -> Iterator[Candidate]:
    """Yield edits that add the wanted keys (or `type` and `rope_type`) to each rope block."""
    for path, block in config_entries(job.config):
        if path[-1] in ("rope_scaling", "rope_parameters") and isinstance(block, dict):
            kind = block.get("rope_type") or block.get("type")
            inner = values | {"type": kind, "rope_type": kind}
            inner |= rope if isinstance(rope := values.get("rope_parameters"), dict) else {}
            lacking = [key for key in wanted or ("type", "rope_type") if key not in block]
            if changes := {(*path, key): inner[key] for key in lacking if inner.get(key)}:
                yield Candidate("missing-key", changes, directed=True)


def _scaling_block(
    section: KeyPath, stated: dict[str, Any], values: dict[str, Any]
) -> Iterator[Candidate]:
    """Yield edits that add ``rope_scaling``, for a runtime that cannot do without one."""
    meant = rope_spellings(values)
    # transformers lets `rope_scaling` replace `rope_parameters`, and then reads `rope_theta` from
    # outside the block, so write the base there too.
    base = {(*section, key): meant[key] for key in meant.keys() & {"rope_theta"} - stated.keys()}
    scaling = meant.get("rope_scaling")
    neutral = {"type": "yarn", "rope_type": "yarn", "factor": 1.0}
    for block in [scaling] if scaling else [{}, neutral]:
        changes = {(*section, "rope_scaling"): block} | base
        yield Candidate("missing-key", changes, directed=bool(scaling))


def _values_for(
    wanted: list[str], job: Job, failure: Failure, values: dict[str, Any]
) -> tuple[dict[str, Any], list[str]]:
    """Find a value for each wanted key, and list the keys that got only a placeholder."""
    found, guessed = {}, []
    for key in wanted:
        try:
            found[key] = lookup(key, values)
        except KeyError:
            if key == "text_config" and not text_section(job.config):
                found[key] = job.config
            elif job.tensors and failure.kind == "TypeError" and failure.required_keys:
                found[key] = _placeholder(key, values)
                guessed.append(key)
    return found, guessed


def _placeholder(key: str, values: dict[str, Any]) -> Any:
    """Make up a value for a required key. Later trials correct it from the tensor shapes."""
    if re.search(r"(size|dim)$", key):
        return values.get("hidden_size")
    if re.search(r"bias$|norm$|^use_", key):
        return False
    return 0 if "dense" in key else None
