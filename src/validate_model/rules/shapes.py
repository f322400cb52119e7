"""Rules for sizes and flags in the config that the weights contradict."""

from collections.abc import Iterator

from validate_model.analysis.diagnosis.causes import Cause
from validate_model.analysis.diagnosis.mismatch_groups import MismatchGroup
from validate_model.analysis.prediction.predicted_files import PredictedLayout
from validate_model.rules.common import cause_claim, group_claim, likewise, wrong_shape
from validate_model.rules.rule import MISFITS, Claim, Rule
from validate_model.schema.phrasing import tensors_named
from validate_model.schema.problems import dotted, show_value, value_at
from validate_model.schema.snapshot import CONFIG


def _describe_wrong_setting(cause: Cause) -> tuple[str, str, str]:
    """Return a wrong config key, its current value and the value that fits the weights, as text."""
    path, value = next(iter(cause.candidate.changes.items()))
    stated = value_at(cause.config, path)
    unset = f"not set, so taken as {show_value(cause.before.settings.get(path[-1]))}"
    return dotted(path), unset if stated is None else show_value(stated), show_value(value)


def _describe_fixed_tensors(cause: Cause) -> str:
    return tensors_named(mismatch.name for mismatch in cause.cured) or "the weights"


SHAPE_MISMATCH = Rule(
    "shape-mismatch",
    "error",
    "crash",
    "A size or count in the config does not fit the weights.",
    "Set the key to the value that the weights fit.",
    repaired_by="--fix",
)


@SHAPE_MISMATCH.check
def size_disagrees_with_tensors(cause: Cause) -> Iterator[Claim]:
    if cause.candidate.kind == "size":
        key, current, right = _describe_wrong_setting(cause)
        misshapen = any(m.kind in ("shape", "packing") for m in cause.before.mismatches)
        tensors = _describe_fixed_tensors(cause) if misshapen else "the weights"
        yield cause_claim(
            cause, f"`{key}` is {current}, but {tensors} fit {right}", f"Set `{key}` to {right}."
        )


@SHAPE_MISMATCH.check
def shapes_fit_no_config_value(group: MismatchGroup) -> Iterator[Claim]:
    if group.kind == "shape":
        fix = "No one config value explains this; take the config and weights from the same model."
        yield group_claim(group, wrong_shape(group.members[0]) + likewise(group), fix)


FLAG_MISMATCH = Rule(
    "flag-mismatch",
    "error",
    "crash",
    "A switch in the config, such as a bias flag, does not fit the tensors that the weights have.",
    "Set the key to the value that the weights fit.",
    repaired_by="--fix",
)


@FLAG_MISMATCH.check
def flag_disagrees_with_tensors(cause: Cause) -> Iterator[Claim]:
    if cause.candidate.kind != "flag":
        return
    key, current, right = _describe_wrong_setting(cause)
    fewer = len(cause.after.mismatches) < len(cause.before.mismatches)
    if fewer and all(mismatch.kind == "missing" for mismatch in cause.cured):
        verb = "lack"
        fix = f"If the model was trained without them, set `{key}` to {right}; else restore them."
    else:
        verb, fix = "hold", f"Set `{key}` to {right}."
    yield cause_claim(
        cause, f"`{key}` is {current}, but the weights {verb} {_describe_fixed_tensors(cause)}", fix
    )


@FLAG_MISMATCH.superseding(MISFITS)
def predicted_runtime_ties_otherwise(layout: PredictedLayout) -> Iterator[Claim]:
    key, config, (stated, tied) = "tie_word_embeddings", layout.config, layout.ties
    absent = f"`{key}` is absent, so {config.runtime} takes it as {show_value(tied)}"
    state = absent if stated is None else f"`{key}` is {show_value(stated)}"
    # An output head may have another name than `lm_head`, but it has the embedding's shape.
    embedding = layout.tensors.get("model.embed_tokens.weight")
    alone = embedding and [t.shape for t in layout.tensors.values()].count(embedding.shape) == 1
    if tied is True and layout.head and config.architecture in config.facts.tensors.keeps_head:
        yield Claim(
            f"{state}, and then refuses the stored `{layout.head}`",
            f"Set `{key}` to false.",
            CONFIG,
            key,
        )
    elif tied is False and not layout.head and (stated is None or alone):
        yield Claim(
            f"{state}, but the weights lack `lm_head.weight`", f"Set `{key}` to true.", CONFIG, key
        )
