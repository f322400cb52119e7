"""Findings for what is left when no edit explains a failed load."""

import re
from collections.abc import Iterator

from validate_model.rules import catalog
from validate_model.rules.phrasing import listed, tensors_named
from validate_model.schema.evidence import Attempt, Failure, Job, Mismatch
from validate_model.schema.header import Header
from validate_model.schema.problems import shown
from validate_model.schema.results import Finding
from validate_model.schema.snapshot import CONFIG

_LORA = re.compile(r"\.lora_(A|B|a|b|embedding_[AB]|magnitude_vector)\b")
_TOWER = re.compile(r"vis(ion|ual)|image_|multi_modal|mm_projector")


def required_keys(failure: Failure) -> list[str]:
    """The config keys that an error says are absent."""
    if failure.kind == "TypeError" and "required" in failure.message:
        return re.findall(r"'(\w+)'", failure.message.partition("required")[2])
    named = re.fullmatch(r"'(\w+)'", failure.message)
    return [named[1]] if named and failure.kind == "KeyError" else []


def lost_tensor(failure: Failure) -> str | None:
    named = re.fullmatch(r"'([\w-]+(?:\.[\w-]+)+)'", failure.message)
    return named[1] if named and failure.kind == "KeyError" else None


def unmerged_lora(job: Job) -> Finding | None:
    names = [name for name in job.tensors or () if _LORA.search(name)]
    if not names:
        return None
    message = f"the weights hold {len(names):,} unmerged LoRA tensors, such as `{names[0]}`"
    return catalog.LORA_UNMERGED(message, subject=names[0])


def unsupported(job: Job, failure: Failure, elsewhere: str | None) -> Finding:
    kind = shown(job.config.get("model_type"))
    if failure.phase == "dependency":
        message = f"{job.runtime} cannot load `model_type` {kind} as installed: {failure.message}"
        fix = f"Install the package that {job.runtime} asks for when it loads this model."
    else:
        message = f"{job.runtime} does not support the architecture {kind} (`model_type`)"
        fix = f"Upgrade {job.runtime} if the architecture is new; it runs generative models only."
        if elsewhere:
            fix = f"Use {elsewhere}, which has this architecture (`--runtime {elsewhere}`)."
        elif "auto_map" in job.config:
            message += "; the repo's own code (`auto_map`) is for transformers, and of no use to it"
    return catalog.UNSUPPORTED_ARCHITECTURE(message, fix, file=CONFIG, subject="model_type")


def failure_finding(job: Job, failure: Failure) -> Finding:
    if required_keys(failure) == ["quant_method"]:
        message = f"`quantization_config` names no `quant_method`, so {job.runtime} cannot load it"
        return catalog.QUANTIZATION_FOREIGN(message, file=CONFIG, subject="quantization_config")
    if keys := required_keys(failure):
        message = f"{job.runtime} needs {listed(keys, 8)}, which the config does not have"
        return catalog.CONFIG_KEY_MISSING(message, file=CONFIG, subject=keys[0])
    if name := lost_tensor(failure):
        return catalog.TENSOR_MISSING(f"no weight file holds `{name}`", subject=name)
    section = job.config.get("text_config") or job.config
    keys = [word for word in failure.words if isinstance(section, dict) and word in section]
    when = "at the first token" if failure.phase == "trace" else "to load"
    place = f", in `{failure.module}`" if failure.module else ""
    hint = f". The failing code reads {listed(keys)}" if keys else ""
    message = f"{job.runtime} fails {when}{place}: {failure}{hint}"
    subject = keys[0] if keys else failure.module
    return catalog.RUNTIME_FAILURE(message, file=CONFIG if keys else None, subject=subject)


def mismatch_findings(
    attempt: Attempt, headers: dict[str, Header]
) -> Iterator[tuple[Finding, set[str]]]:
    """One finding for each group of mismatches, with the kinds in that group."""
    groups: dict[str, list[Mismatch]] = {}
    packed = {m.name.rpartition(".")[0] for m in attempt.mismatches if m.detail == "uint32"}
    for mismatch in attempt.mismatches:
        groups.setdefault(_group(mismatch, packed), []).append(mismatch)
    if "missing" in groups and "unexpected" in groups:
        lacking, extra = groups["missing"], groups["unexpected"]
        if _blocks(lacking) == _blocks(extra):
            del groups["missing"], groups["unexpected"]
            message = (
                f"the weights hold {tensors_named(m.name for m in extra)} where the model has "
                f"{tensors_named(m.name for m in lacking)}: they are named, fused or split "
                f"another way, as `{extra[0].name}` against `{lacking[0].name}`"
            )
            yield catalog.TENSOR_LAYOUT(message, subject=extra[0].name), {"missing", "unexpected"}
    for group, members in groups.items():
        first = members[0].name
        file = next((name for name, header in headers.items() if first in header.tensors), None)
        finding = _group_finding(group, members, crashes=attempt.failure is not None)
        yield finding.model_copy(update={"file": file}), {m.kind for m in members}


def _blocks(mismatches: list[Mismatch]) -> set[tuple[str, ...]]:
    return {tuple(re.findall(r"\.(\d+)\.", m.name)[:1]) for m in mismatches}


def _group(mismatch: Mismatch, packed: set[str]) -> str:
    module, _, leaf = mismatch.name.rpartition(".")
    if mismatch.kind == "packing" or leaf in ("scales", "biases") or module in packed:
        return "quantization"
    if mismatch.kind == "dtype" and "not uint" in mismatch.detail:
        return "quantization"
    if mismatch.kind == "shape" and sorted(mismatch.expected) == sorted(mismatch.found):
        return "transposed"
    return "tower" if mismatch.kind == "missing" and _TOWER.search(module) else mismatch.kind


def _group_finding(group: str, members: list[Mismatch], *, crashes: bool) -> Finding:
    first, names = members[0], tensors_named(m.name for m in members)
    shapes = f"`{first.name}` is {list(first.found)}, but the model needs {list(first.expected)}"
    likewise = f"; {len(members):,} tensors differ: {names}" if members[1:] else ""
    if group == "quantization":
        complaint = {
            "missing": f"`{first.name}` is missing from a quantized layer",
            "unexpected": f"`{first.name}` belongs to no layer that is quantized that way",
            "dtype": f"`{first.name}` of a quantized layer is {first.detail}",
            "packing": f"`{first.name}` {list(first.found)} and its `scales` fit no quantization "
            f"that MLX has ({first.detail})",
            "shape": shapes + (": it is packed, but has no `scales`" * (first.detail == "uint32")),
        }[first.kind]
        silent = first.kind == "dtype" and not crashes
        return catalog.QUANTIZATION_MISMATCH(
            complaint + likewise, subject=first.name, effect="wrong-output" if silent else None
        )
    if group == "transposed":
        return catalog.TENSOR_LAYOUT(f"{shapes}: it is transposed{likewise}", subject=first.name)
    if group == "shape":
        fix = "No one config value explains this; take the config and weights from the same model."
        return catalog.SHAPE_MISMATCH(shapes + likewise, fix, subject=first.name)
    if group == "dtype":
        message = f"`{first.name}` is {first.detail}{likewise}"
        return catalog.TENSOR_DTYPE(
            message, subject=first.name, effect="crash" if crashes else None
        )
    example = f", such as `{first.name}`" if len(members) > 2 else ""
    if group == "unexpected":
        message = f"the model has no place for {names}{example}"
        return catalog.TENSOR_UNEXPECTED(message, subject=first.name)
    rule = (
        catalog.TOWER_MISSING if group == "tower" and len(members) > 4 else catalog.TENSOR_MISSING
    )
    return rule(f"no weight file holds {names}{example}", subject=first.name)
