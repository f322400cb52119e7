"""Rules for embedding model settings that the runtime refuses or silently ignores."""

import math
from collections.abc import Iterator
from dataclasses import replace

from validate_model.analysis.diagnosis.causes import LoadResult
from validate_model.analysis.repo.sentence_modules import (
    SentencesDiffer,
    SentenceSettings,
    Truncation,
)
from validate_model.analysis.repo.tokenizer_files import Tokenizer
from validate_model.loaders.targets import Target
from validate_model.rules.misreads import KEY_IGNORED
from validate_model.rules.rule import Claim, Rule
from validate_model.runtimes.registry import Runtime
from validate_model.schema.problems import show_value
from validate_model.schema.snapshot import (
    CONFIG,
    MODULES,
    PROMPTS_CONFIG,
    SENTENCE_CONFIG,
    TOKENIZER_CONFIG,
)
from validate_model.worker.protocol import EncoderFacts

_STANDARD_MODULES = ("Transformer", "Pooling", "Normalize")
# Rounding leaves a relative error of about 1e-6, well below this tolerance.
_PADDING_TOLERANCE = 2e-3
_MIN_MATCHING_COSINE = 0.99

MODULE_MISSING = Rule(
    "module-missing",
    "error",
    "wrong-output",
    "`modules.json`, or the settings of a module that it lists, is absent or cannot be read.",
    "Copy the file from the original model.",
)


@MODULE_MISSING.check
def module_settings_are_unreadable(declared: SentenceSettings, target: Target) -> Iterator[Claim]:
    if file := declared.unreadable:
        state = "cannot be read" if file in target.snapshot.sizes else "is absent"
        message = f"`{file}` {state}, so nothing says how the model's states are pooled"
        yield Claim(message, None, file, file, general=True)


MODULE_UNSUPPORTED = Rule(
    "module-unsupported",
    "error",
    "crash",
    "The model has a further module, such as a Dense projection, that the runtime does not apply.",
    "Use sentence-transformers, or apply the module to the runtime's vectors yourself.",
    blame=None,
)


@MODULE_UNSUPPORTED.superseding("tensor-unexpected", "tensor-prefix", "embedding-normalised")
def module_is_refused_or_left_out(
    declared: SentenceSettings, load: LoadResult, runtime: Runtime
) -> Iterator[Claim]:
    for module in (m for m in declared.modules if m.kind not in _STANDARD_MODULES and m.folder):
        own = {name for name in load.stated.tensors or () if name.startswith(f"{module.folder}.")}
        refused = (
            any(m.name in own for m in load.attempt.mismatches)
            or not own <= (load.job.tensors or {}).keys()
        )
        ignored = load.works and load.job.tensors is not None and own <= set(load.attempt.unused)
        if refused or ignored:
            outcome = (
                "refuses its tensors" if refused else "leaves it out, so the embeddings are wrong"
            )
            message = (
                f"the model has a {module.kind} module (`{module.folder}`), but {runtime.name} "
                f"{outcome}"
            )
            yield Claim(
                message, None, MODULES, module.folder, effect=None if refused else "wrong-output"
            )
            return


POOLING_MISMATCH = Rule(
    "pooling-mismatch",
    "error",
    "wrong-output",
    "The runtime pools the tokens' states otherwise than the repo declares, or refuses to.",
    "Pool `last_hidden_state` yourself, or use a runtime that reads the pooling file.",
)


@POOLING_MISMATCH.check
def pooling_is_not_as_declared(
    facts: EncoderFacts, declared: SentenceSettings, runtime: Runtime
) -> Iterator[Claim]:
    if not (declared.pooling and (module := declared.first("Pooling"))):
        return
    stated = f"`{declared.pooling}` pooling is declared, but {runtime.name}"
    claim = Claim("", None, module.config, "pooling_mode")
    # `mean_sqrt_len_tokens` pooling differs from mean pooling only in the vector's length.
    meant = declared.pooling.replace("mean_sqrt_len_tokens", "mean")
    if facts.failure:
        yield replace(claim, message=f"{stated} raises {facts.failure}", effect="crash")
    elif facts.pooling not in (None, meant):
        yield replace(claim, message=f"{stated} returns the `{facts.pooling}` of the states")
    elif facts.bare_pooling != facts.pooling:
        message = (
            f"{stated} returns the `{facts.bare_pooling}` unless it is told, as its server does"
        )
        fix = "In your own code, set `model.pooling_config = read_pooling_config(folder)`."
        yield replace(claim, message=message, fix=fix, severity="info")


EMBEDDING_NORMALISED = Rule(
    "embedding-normalised",
    "warning",
    "wrong-output",
    "The runtime scales vectors to length 1 where the repo does not, or the reverse. Cosines are "
    "the same; dot products and distances differ.",
    "Compare the vectors by their cosine.",
)


@EMBEDDING_NORMALISED.check
def normalisation_is_not_as_declared(
    facts: EncoderFacts, declared: SentenceSettings, runtime: Runtime
) -> Iterator[Claim]:
    if (
        declared.pooling
        and not facts.failure
        and facts.normalised != bool(declared.first("Normalize"))
    ):
        has, does = ("no", "normalises anyway") if facts.normalised else ("a", "does not normalise")
        message = (
            f"the model has {has} Normalize module, but {runtime.name} {does}, so dot products "
            "differ"
        )
        yield Claim(message, None, MODULES, "Normalize")


PROMPT_IGNORED = Rule(
    "prompt-ignored",
    "warning",
    "wrong-output",
    "The repo has a default prompt, which the runtime does not put before a text.",
    "Put the prompt before each text yourself.",
)


@PROMPT_IGNORED.check
def default_prompt_is_not_added(
    declared: SentenceSettings, runtime: Runtime, _: EncoderFacts
) -> Iterator[Claim]:
    if declared.prompt:
        message = (
            f"the default prompt is {show_value(declared.prompt)}, which {runtime.name} does not "
            "add"
        )
        yield Claim(message, None, PROMPTS_CONFIG, "default_prompt_name")


@KEY_IGNORED.check
def encoder_setting_is_ignored(
    facts: EncoderFacts,
    load: LoadResult,
    runtime: Runtime,
    declared: SentenceSettings | None,
    text: Tokenizer | None,
) -> Iterator[Claim]:
    config, name = load.stated.config, runtime.name
    if config.get("is_decoder") is True and facts.looks_ahead:
        message = f"`is_decoder` is true, but in {name} each token also sees those after it"
        yield Claim(message, None, CONFIG, "is_decoder")
    if config.get(key := "use_bidirectional_attention") is True and not (
        facts.looks_ahead or facts.failure
    ):
        yield Claim(
            f"`{key}` is true, but in {name} no token sees those after it", None, CONFIG, key
        )
    if declared and declared.lower_cases and text and text.facts.keeps_case:
        message = f"`do_lower_case` is true, but {name} gives the tokenizer the text as it is"
        yield Claim(message, "Lower-case each text yourself.", SENTENCE_CONFIG, "do_lower_case")
    if declared and (cut := declared.dimensions) and cut < config.get("hidden_size", math.inf):
        message = f"`truncate_dim` is {cut:,}, but {name} returns the whole vector"
        fix = f"Keep the first {cut:,} values of each vector."
        yield Claim(message, fix, PROMPTS_CONFIG, "truncate_dim")


TRUNCATION_DIFFERS = Rule(
    "truncation-differs",
    "warning",
    "wrong-output",
    "The runtime cuts a long text at another length than `max_seq_length`.",
    "Cut texts to that length yourself.",
)


@TRUNCATION_DIFFERS.check
def text_is_cut_at_another_length(
    cut: Truncation, runtime: Runtime, target: Target
) -> Iterator[Claim]:
    if cut.used != cut.declared:
        message = (
            f"`max_seq_length` is {cut.declared:,}, but {runtime.name} does not cut a text there: "
            f"vectors differ past {min(cut.used, cut.declared):,} tokens"
        )
        fix = f"Tokenize with `truncation=True, max_length={cut.declared}`."
        file = SENTENCE_CONFIG if SENTENCE_CONFIG in target.snapshot.sizes else None
        yield Claim(message, fix, file, "max_seq_length")


PADDING_DIFFERS = Rule(
    "padding-differs",
    "error",
    "wrong-output",
    "A text in a padded batch gets another vector or score than it gets alone.",
    "Encode one text at a time, and report it to the runtime.",
    blame=None,
)


@PADDING_DIFFERS.check
def padding_changes_the_result(
    facts: EncoderFacts, runtime: Runtime, declared: SentenceSettings | None, text: Tokenizer | None
) -> Iterator[Claim]:
    if facts.failure and not (declared and (declared.pooling or declared.unreadable)):
        yield Claim(
            f"{runtime.name} fails on a padded batch: {facts.failure}",
            None,
            None,
            "attention_mask",
            effect="crash",
        )
    elif facts.non_finite_at:
        message = (
            f"in {runtime.name}, a short text gives NaN in the repo's dtype once its batch is "
            f"padded to {facts.non_finite_at} tokens, past the attention window"
        )
        fix = "Store it in bfloat16 or float32, or batch only texts of like length."
        yield Claim(message, fix, subject="attention_mask")
    elif not facts.padding_error < _PADDING_TOLERANCE:
        message = (
            f"in {runtime.name}, padding moves a text's result by {facts.padding_error:.2g} "
            "(relative L2)"
        )
        if text and text.facts.pads_left:
            fix = 'The tokenizer pads on the left; set `padding_side` to "right".'
            yield Claim(message, fix, TOKENIZER_CONFIG, "padding_side")
        else:
            yield Claim(message, subject="attention_mask")


LATER_CALL_FAILS = Rule(
    "later-call-fails",
    "error",
    "crash",
    "The runtime's model keeps something of one call, and fails on a later call of another size.",
    "The repo is not at fault. Give every call as many texts, and report it to the runtime.",
    blame=None,
)


@LATER_CALL_FAILS.check
def one_text_fails_after_a_batch(facts: EncoderFacts, runtime: Runtime) -> Iterator[Claim]:
    if facts.after_batch:
        yield Claim(f"after a batch, {runtime.name} fails on a single text: {facts.after_batch}")


EMBEDDING_DIVERGES = Rule(
    "embedding-diverges",
    "error",
    "wrong-output",
    "With `--reference`: the vectors differ from sentence-transformers', for no cause found.",
    "Use sentence-transformers for this model.",
    vague=True,
    blame=None,
)


@EMBEDDING_DIVERGES.check
def vectors_differ_from_sentence_transformers(
    found: SentencesDiffer, declared: SentenceSettings
) -> Iterator[Claim]:
    if found.length != found.true_length:
        message = f"a vector has {found.length:,} values, and the reference's {found.true_length:,}"
        yield Claim(message, subject=MODULES)
    elif found.cosine < _MIN_MATCHING_COSINE and not declared.prompt:
        message = f"a text's vector has a cosine of {found.cosine:.2f} to sentence-transformers'"
        yield Claim(message, subject=MODULES)
