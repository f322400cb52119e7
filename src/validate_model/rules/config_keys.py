"""Rules for config keys that a runtime requires or fails on."""

import contextlib
from collections.abc import Iterator

from validate_model.analysis.diagnosis.causes import Cause
from validate_model.analysis.diagnosis.loading import UnexplainedFailure
from validate_model.analysis.diagnosis.missing_keys import section_of
from validate_model.analysis.prediction.predicted_config import DecodedConfig, RefusedScaling
from validate_model.analysis.prediction.predicted_files import NoArchitecture
from validate_model.analysis.repo.key_names import lookup
from validate_model.analysis.repo.tokenizer_files import TokenizerFailure
from validate_model.rules.common import cause_claim
from validate_model.rules.rule import Claim, Rule
from validate_model.runtimes.registry import Runtime
from validate_model.schema.phrasing import quote_names, settings_text
from validate_model.schema.problems import REMOVE, dotted, show_value, value_at
from validate_model.schema.snapshot import CONFIG
from validate_model.worker.protocol.tokenizers import Refusal

CONFIG_KEY_MISSING = Rule(
    "config-key-missing",
    "error",
    "crash",
    "The runtime requires a key that the config lacks, or reads it from another place. "
    "transformers often has a default for it.",
    "Add the key where the runtime reads it.",
    repaired_by="--fix",
)


@CONFIG_KEY_MISSING.check
def adding_a_key_fixes_the_load(cause: Cause, runtime: Runtime) -> Iterator[Claim]:
    if (candidate := cause.candidate).kind == "missing-key":
        keys = quote_names(map(dotted, candidate.changes))
        message = f"{runtime.name} needs {keys}, which the config lacks or has elsewhere"
        caveat = ", if that is how the model was trained" if candidate.guessed else ""
        yield cause_claim(cause, message, f"Add {settings_text(candidate.changes)}{caveat}.")


@CONFIG_KEY_MISSING.check
def required_key_has_no_known_value(
    unexplained: UnexplainedFailure, runtime: Runtime
) -> Iterator[Claim]:
    if (keys := unexplained.failure.required_keys) not in ((), ("quant_method",)):
        message = f"{runtime.name} needs {quote_names(keys, 8)}"
        if section := section_of(unexplained.failure):
            fix = f"Copy `{section}` from the original model; for text alone, use mlx-lm."
            message += f" in `{section}`, where the config does not have them"
            yield Claim(message, fix, CONFIG, section)
        else:
            yield Claim(f"{message}, which the config does not have", None, CONFIG, keys[0])


@CONFIG_KEY_MISSING.check
def architectures_is_not_one_name(absent: NoArchitecture, runtime: Runtime) -> Iterator[Claim]:
    if absent.key == "architectures":
        message = (
            f"{runtime.name} chooses its loader by `architectures`, which is "
            f"{show_value(absent.stated)} and not one name"
        )
        fix = 'Name the model\'s class, as in "architectures": ["LlamaForCausalLM"].'
        yield Claim(message, fix, CONFIG, absent.key)


@CONFIG_KEY_MISSING.check
def predicted_runtime_requires_key(config: DecodedConfig) -> Iterator[Claim]:
    missing, meant = config.decoded.missing, {}
    if not missing or dotted(missing[0]) in config.known_bad:
        return
    for path in missing:
        with contextlib.suppress(KeyError):
            if config.meaning and (value := lookup(path[-1], config.meaning.values)) is not None:
                meant[path] = value
    message = (
        f"{config.runtime} requires {quote_names(map(dotted, missing), 8)}, which the config "
        "lacks or "
        "has elsewhere"
    )
    fix = f"Add {settings_text(meant)}." if len(meant) == len(missing) else None
    yield Claim(message, fix, CONFIG, dotted(missing[0]))


CONFIG_KEY_REFUSED = Rule(
    "config-key-refused",
    "error",
    "crash",
    "The runtime fails on a config value, while building the model or at the first token.",
    "Change the value to one that the runtime accepts.",
)


@CONFIG_KEY_REFUSED.check
def changing_a_value_fixes_the_load(cause: Cause, runtime: Runtime) -> Iterator[Claim]:
    if cause.candidate.kind not in ("refused", "retyped"):
        return
    path, value = next(iter(cause.candidate.changes.items()))
    key, failure = dotted(path), cause.before.failure
    when = "at the first token" if failure and failure.phase == "trace" else "to load"
    if cause.candidate.kind == "retyped":
        fix = f"Write `{key}` as {show_value(value)}."
    else:
        remedy = "without it" if value is REMOVE else f"with {show_value(value)}"
        fix = f"Correct `{key}`. The model runs {remedy}, but check that this is what was meant."
    message = (
        f"`{key}` is {show_value(value_at(cause.config, path))}, on which {runtime.name} fails "
        f"{when}"
    )
    yield cause_claim(cause, message + (f": {failure}" if failure else ""), fix)


@CONFIG_KEY_REFUSED.check
def tokenizer_loader_refuses_config(failed: TokenizerFailure) -> Iterator[Claim]:
    if failed.kind == "config-value":
        message = (
            f"transformers refuses the config as it loads the tokenizer: {failed.failure.message}"
        )
        yield Claim(message, None, CONFIG, failed.failure.named_key)


@CONFIG_KEY_REFUSED.check
def predicted_runtime_decodes_another_type(config: DecodedConfig) -> Iterator[Claim]:
    for path, wanted in list(config.decoded.mistyped.items())[:8]:
        if (key := dotted(path)) not in config.known_bad:
            message = (
                f"`{key}` is {show_value(value_at(config.raw, path))}, but {config.runtime} "
                "decodes it "
                f"as {wanted}"
            )
            yield Claim(message, None, CONFIG, key)


@CONFIG_KEY_REFUSED.check
def transformers_refuses_config(refusal: Refusal, runtime: Runtime) -> Iterator[Claim]:
    message = (
        f"{runtime.name} reads the config with transformers, which refuses it: {refusal.reason}"
    )
    yield Claim(message, None, CONFIG, refusal.key)


@CONFIG_KEY_REFUSED.check
def predicted_runtime_refuses_rope_scaling(
    refused: RefusedScaling, runtime: Runtime
) -> Iterator[Claim]:
    spellings = quote_names(refused.support.spellings)
    complaint = f"is of the kind `{refused.kind}`" if refused.kind else f"has no {spellings}"
    complaint = f"lacks {quote_names(refused.lacking)}" if refused.lacking else complaint
    how = "aborts the whole process" if refused.aborts else "fails to load"
    fix = (
        f"{runtime.name} applies {quote_names(refused.support.applied, 9)} here, named by "
        f"{spellings}."
    )
    yield Claim(
        f"`{refused.key}` {complaint}, on which {runtime.name} {how}", fix, CONFIG, refused.key
    )
