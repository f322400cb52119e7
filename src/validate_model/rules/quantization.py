"""Rules for quantization blocks, packed tensors, and other libraries' formats."""

import re
from collections.abc import Iterator
from dataclasses import replace

from validate_model.analysis.diagnosis.causes import Cause
from validate_model.analysis.diagnosis.loading import (
    LoadedModel,
    RefusedQuantization,
    UnexplainedFailure,
)
from validate_model.analysis.diagnosis.mismatch_groups import MismatchGroup
from validate_model.analysis.diagnosis.safe_edits import holds_only_floats
from validate_model.analysis.meaning.known_issues import MatchedIssue
from validate_model.analysis.memory.footprint import bits_per_weight, usual_bits
from validate_model.analysis.prediction.predicted_files import PredictedPacking
from validate_model.analysis.repo.foreign_formats import ForeignFormat, declared_method
from validate_model.loaders.targets import Target
from validate_model.rules.common import (
    cause_claim,
    group_claim,
    issue_claims,
    likewise,
    wrong_shape,
)
from validate_model.rules.predicted_packing import packing_refusal
from validate_model.rules.rule import MISFITS, Claim, Rule, with_fix_hint
from validate_model.runtimes.registry import Runtime
from validate_model.schema.config_reading import ParsedConfig
from validate_model.schema.edits import SetKeys
from validate_model.schema.phrasing import quote_names
from validate_model.schema.problems import REMOVE, dotted, show_value, value_at
from validate_model.schema.snapshot import CONFIG

QUANTIZATION_MISMATCH = Rule(
    "quantization-mismatch",
    "error",
    "crash",
    "The MLX `quantization` block and the packed tensors disagree, or MLX refuses the settings.",
    "Convert the model again with `mlx_lm.convert -q`.",
    repaired_by="--fix",
)


@QUANTIZATION_MISMATCH.check
def block_disagrees_with_weights(cause: Cause) -> Iterator[Claim]:
    if cause.candidate.kind != "quantization":
        return
    changes, actual = cause.candidate.changes, cause.after.quantized
    first, *others = changes
    if len(first) == 1 and changes[first] is REMOVE:
        keys = quote_names(path[0] for path in changes)
        message = (
            f"the config has {keys}, but the weights are not quantized, and loading fails on that"
        )
        fix = f"Remove {keys}."
    elif len(first) == 1:
        stated = cause.config.get("quantization")
        state = (
            "the config has no `quantization` block"
            if stated is None
            else f"`quantization` is {show_value(stated)}"
        )
        message = f"the weights are quantized for MLX, but {state}"
        fix = f'Set "quantization": {show_value(next(iter(actual.values()), changes[first]))}.'
    else:
        layer = first[1]
        truth = (
            f"is packed as {show_value(actual[layer])}" if layer in actual else "is not quantized"
        )
        more = f"; likewise for {len(others)} more layers" if others else ""
        message = (
            f"`quantization` sets `{layer}` to {show_value(value_at(cause.config, first))}, but "
            "that "
            f"layer {truth}{more}"
        )
        fix = f"Set `{dotted(first)}` to {show_value(actual.get(layer, False))}, or remove it."
    yield cause_claim(cause, message, fix)


@QUANTIZATION_MISMATCH.check
def packed_tensors_do_not_fit(group: MismatchGroup, target: Target) -> Iterator[Claim]:
    if group.kind != "quantization":
        return
    first = group.members[0]
    layer, block = first.name.rpartition(".")[0], target.snapshot.json(CONFIG).get("quantization")
    entries = block if isinstance(block, dict) and layer not in block else {}
    if entry := next((key for key in entries if layer.endswith(f".{key}")), None):
        prefix = layer.removesuffix(entry)
        message = (
            f"`quantization` has a per-layer entry for `{entry}`, but the runtime calls that layer "
            f"`{layer}`, so it packs it by the block's defaults{likewise(group)}"
        )
        fix = f"Put `{prefix}` before the name of each such entry, or try another release."
        yield Claim(message, fix, CONFIG, "quantization")
        return
    scales = f".{layer}.scales"
    stored = (name for header in target.snapshot.headers.values() for name in header.tensors)
    packing = ": it is packed, but has no `scales`"
    if any(scales.endswith(f".{name}") for name in stored):
        packing = ": it is packed with other bits than `quantization` gives that layer"
    complaint = {
        "missing": f"`{first.name}` is missing from a quantized layer",
        "unexpected": f"`{first.name}` belongs to no layer that is quantized that way",
        "dtype": (
            f"`{first.name}` of a quantized layer is {first.dtype}, not "
            f"{first.packed_as or 'a float type'}"
        ),
        "packing": (
            f"`{first.name}` {list(first.found)} and its `scales` fit no quantization that MLX has "
            f"({first.refusal})"
        ),
        "shape": wrong_shape(first) + (packing if first.dtype == "uint32" else ""),
    }[first.kind]
    silent = first.kind == "dtype" and not group.crashes
    claim = group_claim(
        group, complaint + likewise(group), effect="wrong-output" if silent else None
    )
    # MLX's own kernel refuses such a dtype, whichever runtime calls it.
    yield replace(claim, misfit=claim.misfit | {"packing"}) if group.crashes else claim


@QUANTIZATION_MISMATCH.check
def mlx_refuses_settings(refused: RefusedQuantization) -> Iterator[Claim]:
    message = (
        f"MLX refuses the `quantization` settings {show_value(refused.settings)}: {refused.reason}"
    )
    yield Claim(message, None, CONFIG, "quantization")


@QUANTIZATION_MISMATCH.superseding(MISFITS, "tensor-unexpected", "tensor-missing", "flag-mismatch")
def predicted_runtime_refuses_packing(packing: PredictedPacking) -> Iterator[Claim]:
    if refusal := packing_refusal(packing):
        yield Claim(*refusal, CONFIG, packing.config.facts.quantization.block or "quantization")


QUANTIZATION_STALE = Rule(
    "quantization-stale",
    "warning",
    "none",
    "The quantization block does not describe the weights. mlx-lm infers the settings from "
    "shapes and loads the model; runtimes that trust the block do not.",
    "Correct or remove the block.",
    repaired_by="--fix",
)


@QUANTIZATION_STALE.check
def block_does_not_describe_weights(built: LoadedModel, parsed: ParsedConfig) -> Iterator[Claim]:
    if (config := parsed.config) is None:
        return
    block, actual = config.quantization, built.attempt.quantized
    key = "quantization" if block else "quantization_config"
    if not actual:
        plain = all(t.dtype not in ("F8_E4M3", "I8", "U8", "U32") for t in built.tensors.values())
        if plain and (block or declared_method(config)):
            keys = [k for k in ("quantization", "quantization_config") if k in (parsed.raw or {})]
            is_safe = holds_only_floats(built.tensors)
            edits = (SetKeys({(name,): REMOVE for name in keys}),) if is_safe and keys else ()
            fix = with_fix_hint(f"Remove `{key}`.", certain=bool(edits))
            message = f"the config has `{key}`, but no layer is quantized"
            yield Claim(message, fix, CONFIG, key, edits=edits)
    elif block:
        stated = {
            "group_size": block.group_size,
            "bits": block.bits,
            "mode": block.mode or "affine",
        }
        overrides = block.overrides
        rest = [settings for path, settings in actual.items() if path not in overrides]
        unknown = [
            p for p, value in overrides.items() if isinstance(value, dict) and p not in actual
        ]
        # Some per-layer entries match no layer, while some layer lacks the entry that it needs.
        if unknown and any(settings != stated for settings in rest):
            message = (
                f"`quantization` has settings for {quote_names(unknown)}, but no layer has that "
                "path"
            )
            yield Claim(
                message, "Key each entry by the layer's path after `sanitize`.", CONFIG, key
            )
        elif rest and stated not in rest:
            message = (
                f"`quantization` says {show_value(stated)}, but the weights are packed as "
                f"{show_value(rest[0])}"
            )
            yield Claim(message, f"Set `quantization` to {show_value(rest[0])}.", CONFIG, key)


QUANTIZATION_PARTIAL = Rule(
    "quantization-partial",
    "warning",
    "none",
    "The group size does not divide the width of most layers, so the converter left them "
    "unquantized, and the model is far larger than its bits say.",
    "Convert it again, with a group size that divides those widths.",
)


@QUANTIZATION_PARTIAL.superseding("quantization-stale")
def group_does_not_divide_most_layers(built: LoadedModel, parsed: ParsedConfig) -> Iterator[Claim]:
    block, model = parsed.config and parsed.config.quantization, built.attempt
    if not block or not isinstance(group := block.group_size, int) or group < 1:
        return
    skipped = {width: count for width, count in model.unpacked.items() if width % group}
    if sum(skipped.values()) <= model.weight_count / 2:
        return
    width = max(skipped, key=skipped.__getitem__)
    message = (
        f"groups of {group} do not divide a width of {width:,}, so "
        f"{sum(skipped.values()) / model.weight_count:.0%} of the weights are not quantized: the "
        f"model has {bits_per_weight(model):.1f} bits a weight, not {block.bits}"
    )
    size = next((size for size in (128, 64, 32) if width % size == 0), None)
    fix = (
        f"Convert it with `--q-group-size {size}`."
        if size
        else "No affine group size divides that."
    )
    yield Claim(message, fix, CONFIG, "quantization.group_size")


QUANTIZATION_MISNAMED = Rule(
    "quantization-misnamed",
    "warning",
    "none",
    "The model's name gives other bits than its weights have.",
    "Rename it, or convert it again with the bits that the name gives.",
    shared=True,
)
_BITS_IN_A_NAME = re.compile(r"(?<![\d.a-z])(\d{1,2})[-_ ]?bits?(?![a-z])")
# Other bit widths in a name, such as the source model's or a mixed recipe's. The name counts as
# right if any of them matches the weights.
_OTHER_BITS_IN_A_NAME = re.compile(
    r"(?:(?<![a-z])(?:o?q|int|[a-z]{0,2}fp|b?f|w)|mixed[-_](?:\d[-_])?)(\d{1,2})(?!\d)"
)
# A bit width counts only if this share of the weights has it, since routers and heads are often
# kept at more bits than the model's name says.
_MIN_WEIGHT_SHARE = 0.1


@QUANTIZATION_MISNAMED.check
def name_gives_other_bits(built: LoadedModel, target: Target) -> Iterator[Claim]:
    name = target.model_name.rpartition("/")[2]
    if not (named := [int(bits) for bits in _BITS_IN_A_NAME.findall(name.lower())]):
        return
    if usual := usual_bits(built.attempt):
        spans, held = list(map(_span_of_bits, built.attempt.packed.values())), f"have {usual} bits"
    elif holds_only_floats(built.tensors) and not re.search("(de|un)quant", name.lower()):
        spans, held = [range(16, 33)], "are not quantized"
    else:
        return
    mentioned = [*named, *map(int, _OTHER_BITS_IN_A_NAME.findall(name.lower()))]
    if not any(bits in span for bits in mentioned for span in spans):
        message = f"`{name}` is named for {named[-1]} bits, but its weights {held}"
        yield Claim(message, subject=f"{named[-1]}bit")


def _span_of_bits(weights_by_bits: dict[int, int]) -> range:
    """The range from the lowest to the highest bit width that enough of the weights have."""
    least = _MIN_WEIGHT_SHARE * sum(weights_by_bits.values())
    common = [bits for bits, count in weights_by_bits.items() if count >= least]
    return range(min(common), max(common) + 1)


QUANTIZATION_FOREIGN = Rule(
    "quantization-foreign",
    "error",
    "crash",
    "The weights are quantized in a format that the runtime cannot read.",
    "Start from the unquantized model, and run `mlx_lm.convert -q` on it.",
)


@QUANTIZATION_FOREIGN.check
def weights_are_in_foreign_format(
    foreign: ForeignFormat, parsed: ParsedConfig, runtime: Runtime
) -> Iterator[Claim]:
    config = parsed.config
    block = config and (config.quantization_config or config.text.quantization_config)
    variant = f" ({show_value(kind)})" if (kind := getattr(block, "format", None)) else ""
    example = f", as `{foreign.tensor}` shows" if foreign.tensor else ""
    message = (
        f"the weights are quantized with {foreign.method}{variant}{example}, which {runtime.name} "
        "cannot load"
    )
    place = (CONFIG, "quantization_config") if block else (None, foreign.tensor)
    yield Claim(message + (f": {foreign.refusal}" if foreign.refusal else ""), None, *place)


@QUANTIZATION_FOREIGN.check
def block_names_no_method(unexplained: UnexplainedFailure, runtime: Runtime) -> Iterator[Claim]:
    if unexplained.failure.required_keys == ("quant_method",):
        message = f"`quantization_config` names no `quant_method`, so {runtime.name} cannot load it"
        yield Claim(message, None, CONFIG, "quantization_config")


@QUANTIZATION_FOREIGN.check
def release_cannot_read_format(met: MatchedIssue, runtime: Runtime) -> Iterator[Claim]:
    return issue_claims(met, runtime, QUANTIZATION_FOREIGN)
