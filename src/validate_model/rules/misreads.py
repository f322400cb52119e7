"""Rules for config settings that the runtime misreads or ignores, though the model loads."""

from collections.abc import Iterator
from dataclasses import replace

from validate_model.analysis.diagnosis.causes import PreparedJob
from validate_model.analysis.meaning.ignored_keys import IgnoredKey, OtherDefault
from validate_model.analysis.meaning.misreads import RopeMisread
from validate_model.analysis.prediction.predicted_config import DecodedConfig, LostRope
from validate_model.analysis.prediction.predicted_files import PredictedLayout
from validate_model.rules.rule import MISFITS, Claim, Rule, with_fix_hint
from validate_model.runtimes.registry import Runtime
from validate_model.schema.edits import SetKeys
from validate_model.schema.phrasing import quote_names, settings_text
from validate_model.schema.problems import dotted, show_value, value_at
from validate_model.schema.snapshot import CONFIG

ROPE_MISREAD = Rule(
    "rope-misread",
    "error",
    "wrong-output",
    "The built model rotates positions otherwise than the config means: the base or scaling is "
    "lost, ignored or applied differently.",
    "Write the settings where the runtime reads them, as `--fix` does where that is certain. If "
    "it reads them nowhere, use transformers.",
)


def _model_file_fix(staged: PreparedJob | None) -> str | None:
    name = staged and staged.job.trust_remote_code and staged.job.config.get("model_file")
    return f"Have `{name}`, the repo's `model_file`, apply the setting." if name else None


@ROPE_MISREAD.check
def built_rope_differs_from_config(
    misread: RopeMisread, runtime: Runtime, staged: PreparedJob | None
) -> Iterator[Claim]:
    differs, cure = misread.difference, misread.cure
    fix = f"No edit to the repo fixes this in {runtime.name}; transformers applies it."
    fix = _model_file_fix(staged) or fix
    if cure:
        fix = with_fix_hint(f"Write {settings_text(cure, 300)}.", certain=misread.certain)
        if misread.remains and not misread.remains.limited:
            fix += " A difference remains that no edit fixes."
    yield Claim(
        f"`{misread.subject}`: {differs.meant}, but {runtime.name} {differs.used}",
        fix,
        CONFIG,
        misread.subject,
        severity="error" if misread.confirmed and not differs.limited else "warning",
        edits=(SetKeys(cure),) if cure and misread.certain else (),
    )


@ROPE_MISREAD.check
def predicted_runtime_loses_rope_setting(lost: LostRope, config: DecodedConfig) -> Iterator[Claim]:
    if lost.bases:
        (meant, used), path = lost.bases, (*config.section, "rope_theta")
        also = f", and ignores `{lost.scaling}` scaling too" if lost.scaling else ""
        message = (
            f"`rope_theta`: base {meant:,.10g} is meant, but {config.runtime} uses "
            f"{used:,.10g}{also}"
        )
        unread = f"No edit to the repo fixes this: {config.runtime} never reads it."
        fix = f"Write {settings_text({path: meant})}." if "rope_theta" in config.fields else unread
        yield Claim(message, fix, CONFIG, dotted(path))
    else:
        older = value_at(config.raw, (*config.section, "rope_scaling"))
        key = config.name("rope_scaling" if older else "rope_parameters")
        past = " past the trained length" if lost.scaling == "dynamic" else ""
        message = (
            f"`{key}`: `{lost.scaling}` scaling is meant{past}, but {config.runtime} applies none"
        )
        yield Claim(message, None, CONFIG, key, severity="warning" if past else "error")


KEY_IGNORED = Rule(
    "key-ignored",
    "error",
    "wrong-output",
    "A key changes the maths in transformers, but has no effect on the built model.",
    "No edit to the repo fixes this; transformers reads the key.",
)


@KEY_IGNORED.check
def key_has_no_effect(
    ignored: IgnoredKey, runtime: Runtime, staged: PreparedJob | None
) -> Iterator[Claim]:
    key = ignored.key
    message = (
        f"`{ignored.subject}` is {show_value(key.meant)}, but {runtime.name} ignores it and uses "
        f"{key.in_use}{key.condition}"
    )
    yield Claim(
        message,
        _model_file_fix(staged),
        CONFIG,
        ignored.subject,
        severity=key.severity,
        effect=ignored.effect,
    )


DEFAULT_DIFFERS = Rule(
    "default-differs",
    "error",
    "wrong-output",
    "A key is absent, and the runtime's default for it is not that of transformers.",
    "Write the key out with transformers' value.",
    repaired_by="--fix",
)


@DEFAULT_DIFFERS.check
def other_default(default: OtherDefault, runtime: Runtime) -> Iterator[Claim]:
    key, changes = dotted(default.path), {default.path: default.meant}
    loss = f", and discards the trained {quote_names(default.dropped)}" if default.dropped else ""
    witness = "the tensors fit" if default.crashes else "transformers reads"
    yield Claim(
        f"`{key}` is absent: {witness} {show_value(default.meant)}, but {runtime.name} uses "
        f"{show_value(default.used)}{loss}",
        with_fix_hint(f"Add {settings_text(changes)}.", certain=default.certain),
        CONFIG,
        key,
        severity="error" if default.certain and not default.slight else "warning",
        effect="crash" if default.crashes else None,
        edits=(SetKeys(changes),) if default.certain else (),
    )


@DEFAULT_DIFFERS.superseding(MISFITS)
def predicted_runtime_ties_by_default(layout: PredictedLayout, runtime: Runtime) -> Iterator[Claim]:
    config, head = layout.config, layout.head
    drops = head and config.architecture not in config.facts.tensors.keeps_head
    if head and drops and layout.ties == (None, True) and config.meant.tie_word_embeddings is False:
        default = OtherDefault(("tie_word_embeddings",), False, True, (head,))
        yield from (replace(claim, severity="error") for claim in other_default(default, runtime))
