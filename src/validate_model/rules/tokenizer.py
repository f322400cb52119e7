"""Rules for a tokenizer that fails to load, garbles text, or does not fit the embedding."""

import re
import unicodedata
from collections.abc import Iterator
from typing import Any

from validate_model.analysis.prediction.predicted_files import PredictedInputs
from validate_model.analysis.repo.tokenizer_files import (
    EmptyTokenizer,
    Tokenizer,
    TokenizerFailure,
    vocabulary_file,
)
from validate_model.loaders.targets import Target
from validate_model.rules.rule import Claim, Rule, with_fix_hint
from validate_model.runtimes.registry import Runtime
from validate_model.schema.edits import SetKeys
from validate_model.schema.phrasing import quote_names, settings_text
from validate_model.schema.problems import KeyPath, show_value
from validate_model.schema.results import Effect, Severity
from validate_model.schema.snapshot import TOKENIZER, TOKENIZER_CONFIG
from validate_model.worker.protocol.tokenizers import RoundTrip, TokenizerFacts

# A text-only export often keeps image and audio tokens past the end of its embedding, where they do
# no harm because no prompt uses them.
_MEDIA_TOKEN = re.compile(r"image|img|audio|video|vision", re.IGNORECASE)


TOKENIZER_BROKEN = Rule(
    "tokenizer-broken",
    "error",
    "crash",
    "The tokenizer is missing, fails to load, or loads with no vocabulary.",
    "Copy `tokenizer.json` and `tokenizer_config.json` from the original model.",
    shared=True,
    repaired_by="--fix",
)


def _edits_for_transformers_4(settings: dict[str, Any]) -> dict[KeyPath, Any]:
    """Respell transformers 5's tokenizer settings so that transformers 4 reads them too."""
    changes: dict[KeyPath, Any] = {}
    if settings.get("tokenizer_class") == "TokenizersBackend":
        changes[("tokenizer_class",)] = "PreTrainedTokenizerFast"
    if isinstance(extra := settings.get("extra_special_tokens"), list):
        known = settings.get("additional_special_tokens") or []
        changes[("extra_special_tokens",)] = {}
        changes[("additional_special_tokens",)] = [*known, *(t for t in extra if t not in known)]
    return changes


@TOKENIZER_BROKEN.check
def tokenizer_fails_to_load(
    failed: TokenizerFailure, target: Target, runtime: Runtime
) -> Iterator[Claim]:
    file = vocabulary_file(target.snapshot)
    if failed.kind != "files":
        return
    if failed.file:
        place = f"`{failed.key}` in `{failed.file}`" if failed.key else f"`{failed.file}`"
        message = f"the tokenizer fails to load on {place}: {failed.failure}"
        subject = failed.key or failed.file
        older = _edits_for_transformers_4(target.snapshot.json(TOKENIZER_CONFIG))
        fits = (
            older and failed.file == TOKENIZER_CONFIG and (not failed.key or (failed.key,) in older)
        )
        yield Claim(
            message,
            with_fix_hint(f"Write {settings_text(older)}.", certain=True)
            if fits
            else f"Correct or remove {place}.",
            failed.file,
            subject,
            shared=not failed.own_setting,
            edits=(SetKeys(older, TOKENIZER_CONFIG),) if fits else (),
        )
    elif file:
        yield Claim(
            f"the tokenizer does not load from `{file}`: {failed.failure}", None, file, file
        )
    else:
        yield Claim(
            f"the repo has no `{TOKENIZER}`, nor any other vocabulary file",
            None,
            TOKENIZER,
            TOKENIZER,
        )


@TOKENIZER_BROKEN.check
def tokenizer_has_no_vocabulary(empty: EmptyTokenizer, target: Target) -> Iterator[Claim]:
    file = vocabulary_file(target.snapshot)
    cause = f"from `{file}`, " if file else f"the repo has no `{TOKENIZER}`, so "
    message = f"{cause}the tokenizer loads with {empty.facts.size} tokens, and cannot encode text"
    # mlx-lm raises on a prompt that encodes to nothing.
    effect: Effect = "wrong-output" if empty.facts.sentence_ids else "crash"
    yield Claim(message, None, file or TOKENIZER, file or TOKENIZER, effect=effect)


@TOKENIZER_BROKEN.check
def predicted_runtime_cannot_build_tokenizer(
    inputs: PredictedInputs, target: Target
) -> Iterator[Claim]:
    policy, name, snapshot = inputs.config.facts.tokenizer, inputs.config.runtime, target.snapshot
    for group in policy.files:
        if snapshot.sizes.keys().isdisjoint(group):
            yield Claim(
                f"{name} needs `{group[0]}`, which the repo lacks", None, group[0], group[0]
            )
            return
    declared = snapshot.json(TOKENIZER_CONFIG).get("tokenizer_class")
    if (
        policy.classes
        and isinstance(declared, str)
        and declared.replace("Fast", "") not in policy.classes
    ):
        fix = 'Set `tokenizer_class` to "PreTrainedTokenizerFast".'
        yield Claim(
            f"{name} has no tokenizer class {show_value(declared)}",
            fix,
            TOKENIZER_CONFIG,
            "tokenizer_class",
        )
    if not (policy.components or policy.decoders) or not (pipeline := snapshot.json(TOKENIZER)):
        return
    for part, known in policy.components.items():
        if unknown := [kind for kind in _component_types(pipeline.get(part)) if kind not in known]:
            message = f"{name} has no {part} of the type {show_value(unknown[0])}, and aborts on it"
            yield Claim(message, f"It has {quote_names(known, 20)}.", TOKENIZER, part)
    if policy.decoders and set(policy.decoders).isdisjoint(
        _component_types(pipeline.get("decoder"))
    ):
        message = f"{name} needs one of {quote_names(policy.decoders)} in the tokenizer's decoder"
        yield Claim(message, None, TOKENIZER, "decoder")


def _component_types(component: Any) -> Iterator[str]:
    if not isinstance(component, dict) or "type" not in component:
        return
    if component["type"] != "Sequence":
        yield str(component["type"])
        return
    for members in component.values():
        if isinstance(members, list):
            for member in members:
                yield from _component_types(member)


TOKENIZER_ROUND_TRIP = Rule(
    "tokenizer-round-trip",
    "error",
    "wrong-output",
    "Text changes on its way through the tokenizer and back.",
    "Copy `tokenizer.json` and `tokenizer_config.json` from the original model.",
    repaired_by="--fix",
)


@TOKENIZER_ROUND_TRIP.check
def text_changes_in_round_trip(tokenizer: Tokenizer) -> Iterator[Claim]:
    """Report only the worst text that encoding and decoding changes, since all share a cause."""
    claims = [
        _garbled_text_claim(tokenizer.facts, trip, path, text)
        for trip in tokenizer.facts.round_trips
        for path, text in (
            ("the tokenizer", trip.decoded),
            ("the streaming detokenizer", trip.streamed),
        )
        if _normalise_text(text) != _normalise_text(trip.text)
    ]
    yield from sorted(claims, key=lambda c: (c.severity == "info", c.severity == "warning"))[:1]


def _normalise_text(text: str) -> str:
    return unicodedata.normalize("NFKC", text).strip()


def _garbled_text_claim(facts: TokenizerFacts, trip: RoundTrip, path: str, text: str) -> Claim:
    message = (
        f"{path} garbles {trip.topic}: {show_value(trip.text)} comes back as {show_value(text)}"
    )
    if facts.file_round_trips:
        message += (
            f". `{TOKENIZER}` alone is right, but the class {facts.class_name} replaces its "
            "pipeline"
        )
        fix = f'Set `tokenizer_class` to "PreTrainedTokenizerFast" in `{TOKENIZER_CONFIG}`.'
        edit = SetKeys({("tokenizer_class",): "PreTrainedTokenizerFast"}, TOKENIZER_CONFIG)
        fix = with_fix_hint(fix, certain=True)
        return Claim(message, fix, TOKENIZER_CONFIG, "tokenizer_class", edits=(edit,))
    # A vocabulary that lacks a writing system, or is uncased, is a limit of the model and not a
    # fault.
    if trip.has_unknown or _normalise_text(text) == _normalise_text(trip.text).lower():
        return Claim(message, None, TOKENIZER, "decoder", severity="info")
    message += "; its decoder or normalizer does not fit its vocabulary"
    return Claim(
        message,
        None,
        TOKENIZER,
        "decoder",
        severity="error" if trip.topic == "spaces" else "warning",
    )


TOKEN_ID_RANGE = Rule(
    "token-id-range",
    "error",
    "wrong-output",
    "The tokenizer has ids past the embedding's rows. MLX raises nothing, and reads other memory.",
    "Use the model's own tokenizer, or resize the embedding.",
)


@TOKEN_ID_RANGE.superseding(
    "template-broken", "template-drops-text", "template-token", "stop-token", "special-token"
)
def tokenizer_is_another_models(tokenizer: Tokenizer) -> Iterator[Claim]:
    if tokenizer.is_foreign:
        message = (
            f"the tokenizer has {tokenizer.facts.size:,} tokens, but the embedding has "
            f"{tokenizer.rows:,} rows (`vocab_size`): it looks to be another model's"
        )
        yield Claim(message, None, TOKENIZER, "vocab_size", general=True)


@TOKEN_ID_RANGE.check
def added_tokens_lie_past_embedding(tokenizer: Tokenizer) -> Iterator[Claim]:
    facts, chat, rows = tokenizer.facts, tokenizer.chat, tokenizer.rows
    beyond = {i: token for i, token in facts.added.items() if rows and i >= rows}
    if beyond and not tokenizer.is_foreign:
        in_prompts = {*facts.sentence_ids, *facts.stop_ids, *(chat.ids if chat else ())}
        reached = any(i in in_prompts or not special for i, (_, special) in beyond.items())
        texts = [text for text, _ in beyond.values()]
        message = (
            f"the added tokens {quote_names(texts)} have ids up to {max(beyond):,}, past the "
            f"embedding's {rows:,} rows (`vocab_size`)"
        )
        idle = all(map(_MEDIA_TOKEN.search, texts))
        severity: Severity = "info" if idle else "error" if reached else "warning"
        yield Claim(message, None, TOKENIZER, "vocab_size", severity=severity, general=True)
