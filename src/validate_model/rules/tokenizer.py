"""Findings about the tokenizer and its special ids."""

import re
import unicodedata
from collections.abc import Iterator
from typing import Any

from validate_model.rules import catalog
from validate_model.rules.phrasing import listed
from validate_model.schema.evidence import ChatFacts, Failure, RoundTrip, TokenizerFacts
from validate_model.schema.problems import shown
from validate_model.schema.results import Effect, Finding
from validate_model.schema.snapshot import (
    CONFIG,
    GENERATION_CONFIG,
    TOKENIZER,
    TOKENIZER_CONFIG,
    Snapshot,
)

_VOCABULARY_FILES = re.compile(
    r"tokenizer\.json|.*\.model|.*\.tiktoken|vocab.*|tekken\.json|.*\.jsonl"
)
# A text-only export often keeps these past the end of its embedding, and never sees them.
_PLACEHOLDER = re.compile(r"image|img|audio|video|vision", re.IGNORECASE)


# Other makers use these types with tokenizers of their own, so the token counts too.
_LLAMA_FAMILY = ("llama", "mllama", "llama4", "llama4_text", "mistral", "mistral3", "mixtral")
_LLAMA_BOS = ("<s>", "<|begin_of_text|>")


def has_vocabulary(snapshot: Snapshot) -> bool:
    return any(_VOCABULARY_FILES.fullmatch(name) for name in snapshot.sizes)


def load_failure(failure: Failure, snapshot: Snapshot) -> Finding:
    if "trust_remote_code" in failure.message or "custom code" in failure.message:
        message = "the tokenizer or its config is code in the repo (`auto_map`), which was not run"
        return catalog.REPO_CODE(message, file=TOKENIZER_CONFIG, subject="auto_map")
    if failure.in_config_class:
        field = re.search(r"field '(\w+)'", failure.message)
        message = f"transformers refuses the config as it loads the tokenizer: {failure.message}"
        return catalog.CONFIG_KEY_REFUSED(message, file=CONFIG, subject=field and field[1])
    file = _vocabulary_file(snapshot)
    if not has_vocabulary(snapshot):
        message = f"the repo has no `{TOKENIZER}`, nor any other vocabulary file"
    else:
        message = f"the tokenizer does not load from `{file}`: {failure}"
    return catalog.TOKENIZER_BROKEN(message, file=file, subject=file)


def config_code_finding(config: dict[str, Any]) -> Finding:
    return catalog.REPO_CODE(
        f"transformers lacks the type {shown(config.get('model_type'))}, so the tokenizer loads "
        "only with the config class in the repo (`auto_map`), which was not run",
        file=CONFIG,
        subject="auto_map",
    )


def _vocabulary_file(snapshot: Snapshot) -> str:
    others = (name for name in snapshot.sizes if _VOCABULARY_FILES.fullmatch(name))
    return TOKENIZER if TOKENIZER in snapshot.sizes else next(others, TOKENIZER)


def setting_failure(failure: Failure, file: str, key: str | None) -> Finding:
    place = f"`{key}` in `{file}`" if key else f"`{file}`"
    message = f"the tokenizer fails to load on {place}: {failure}"
    return catalog.TOKENIZER_BROKEN(
        message, f"Correct or remove {place}.", file=file, subject=key or file
    )


def is_empty(facts: TokenizerFacts) -> bool:
    return facts.size - len(facts.added) < 4 or len(facts.sentence_ids) < 3


def empty_finding(facts: TokenizerFacts, snapshot: Snapshot) -> Finding:
    file = _vocabulary_file(snapshot)
    cause = f"from `{file}`, " if file in snapshot.sizes else f"the repo has no `{file}`, so "
    message = f"{cause}the tokenizer loads with {facts.size} tokens, and cannot encode text"
    # mlx-lm raises on a prompt that encodes to nothing.
    effect: Effect | None = "wrong-output" if facts.sentence_ids else "crash"
    return catalog.TOKENIZER_BROKEN(message, file=file, subject=file, effect=effect)


def round_trip_findings(facts: TokenizerFacts) -> Iterator[Finding]:
    """The first that fails, since they share a cause."""
    for trip in facts.round_trips:
        for path, text in (
            ("the tokenizer", trip.decoded),
            ("the streaming detokenizer", trip.streamed),
        ):
            if _plain(text) != _plain(trip.text):
                yield _round_trip(facts, trip, path, text)
                return


def _plain(text: str) -> str:
    return unicodedata.normalize("NFKC", text).strip()


def _round_trip(facts: TokenizerFacts, trip: RoundTrip, path: str, text: str) -> Finding:
    message = f"{path} garbles {trip.topic}: {shown(trip.text)} comes back as {shown(text)}"
    if facts.file_round_trips:
        return catalog.TOKENIZER_ROUND_TRIP(
            f"{message}. `{TOKENIZER}` alone is right, but the class {facts.class_name} replaces "
            "its pipeline",
            f'Set `tokenizer_class` to "PreTrainedTokenizerFast" in `{TOKENIZER_CONFIG}`.',
            file=TOKENIZER_CONFIG,
            subject="tokenizer_class",
        )
    finding = catalog.TOKENIZER_ROUND_TRIP(
        f"{message}; its decoder or normalizer does not fit its vocabulary",
        file=TOKENIZER,
        subject="decoder",
        severity="error" if trip.topic == "spaces" else "warning",
    )
    # A vocabulary that lacks a script, or has no case, is a limit of the model and no fault.
    if trip.has_unknown or _plain(text) == _plain(trip.text).lower():
        return finding.model_copy(update={"severity": "info", "effect": "none", "message": message})
    return finding


def range_findings(facts: TokenizerFacts, rows: int, in_prompts: set[int]) -> Iterator[Finding]:
    beyond = {i: token for i, token in facts.added.items() if i >= rows}
    if facts.highest_ordinary_id >= rows:
        message = (
            f"the tokenizer has {facts.size:,} tokens, but the embedding has {rows:,} rows "
            "(`vocab_size`): it looks to be another model's"
        )
        yield catalog.TOKEN_ID_RANGE(message, file=TOKENIZER, subject="vocab_size")
    elif beyond:
        reached = any(i in in_prompts or not special for i, (_, special) in beyond.items())
        idle = all(_PLACEHOLDER.search(text) for text, _ in beyond.values())
        yield catalog.TOKEN_ID_RANGE(
            f"the added tokens {listed(text for text, _ in beyond.values())} have ids up to "
            f"{max(beyond):,}, past the embedding's {rows:,} rows (`vocab_size`)",
            file=TOKENIZER,
            subject="vocab_size",
            severity="info" if idle else "error" if reached else "warning",
            effect="none" if idle else None,
        )


def token_ids(stated: Any) -> list[int]:
    """The ids in a value such as ``eos_token_id``, which holds one or a list."""
    values = stated if isinstance(stated, list) else [stated]
    return [int(i) for i in values if type(i) is int or (type(i) is float and i.is_integer())]


def special_id_findings(
    facts: TokenizerFacts, rows: int, files: dict[str, dict[str, Any]]
) -> Iterator[Finding]:
    """``files`` are the config and the generation config."""
    for role, own in facts.special_ids.items():
        key = f"{role}_token_id"
        for file, content in files.items():
            stated = content.get(key)
            ids = token_ids(stated)
            if role == "eos" and isinstance(stated, list) and len(ids) < len(stated):
                message = f"`{key}` is {shown(stated)}, but only token ids can stop generation"
            elif outside := [i for i in ids if i >= rows or (i < 0 and role == "eos")]:
                message = f"`{key}` is {outside[0]:,}, outside the model's {rows:,} tokens"
            elif role == "eos" and (plain := [i for i in ids if _ordinary(i, facts) and i != own]):
                message = (
                    f"`{key}` has {plain[0]:,}, which is ordinary text, so generation stops at it"
                )
            elif role == "bos" and own is not None and ids and own not in ids:
                message = f"`{key}` is {ids[0]:,}, but the tokenizer's BOS is {own:,}"
            else:
                continue
            fix = f"Set `{key}` to the tokenizer's {own}." if own is not None else None
            finding = catalog.SPECIAL_TOKEN(message, fix, file=file, subject=key)
            # Generation reads stop ids alone, and those of the first file that has any.
            overruled = file == CONFIG and files[GENERATION_CONFIG].get(key)
            if role != "eos" or overruled:
                finding = finding.model_copy(update={"severity": "info", "effect": "none"})
            yield finding
            break


def _ordinary(token: int, facts: TokenizerFacts) -> bool:
    return token <= facts.highest_ordinary_id and token not in facts.added


def bos_findings(
    facts: TokenizerFacts, settings: dict[str, Any], model_type: str, chat: ChatFacts | None
) -> Iterator[Finding]:
    if facts.sentence_ids[-1] in facts.stop_ids and facts.sentence_ids[-1] in facts.added:
        yield catalog.SPECIAL_TOKEN(
            "the tokenizer ends every prompt with EOS, so the model takes the text as finished",
            f"Unset `add_eos_token`, and take EOS out of the `post_processor` of `{TOKENIZER}`.",
            file=TOKENIZER,
            subject="add_eos_token",
        )
    bos = facts.special_ids["bos"]
    if bos is None:
        return
    if facts.sentence_ids[:2] == (bos, bos):
        yield catalog.BOS_TOKEN("the tokenizer adds BOS twice", file=TOKENIZER, subject="bos_token")
    elif facts.sentence_ids[0] != bos and (
        facts.file_adds_bos or settings.get("add_bos_token") is True
    ):
        asker = f"`{TOKENIZER}`" if facts.file_adds_bos else "`add_bos_token`"
        yield catalog.BOS_TOKEN(
            f"{asker} asks for a BOS token, but the tokenizer as loaded adds none",
            f"Make `add_bos_token` and the `post_processor` of `{TOKENIZER}` both add BOS.",
            file=TOKENIZER_CONFIG,
            subject="add_bos_token",
        )
    elif facts.sentence_ids[0] != bos:
        text = facts.added.get(bos, ("",))[0]
        in_chat = bool(chat and bos in chat.ids[:8])
        is_gemma = "gemma" in model_type
        trained = is_gemma or (model_type in _LLAMA_FAMILY and text in _LLAMA_BOS)
        # Gemma's own tokenizers add it, until Gemma 4; others may leave it to the template.
        unlike_original = text == "<bos>" and is_gemma and not model_type.startswith("gemma4")
        if unlike_original or (trained and not in_chat):
            yield catalog.BOS_TOKEN(
                f"`{model_type}` models are trained with `{text}` first, but the tokenizer adds no "
                "BOS" + (" to a prompt that skips the chat template" if in_chat else ""),
                f"Make the `post_processor` of `{TOKENIZER}` add BOS, as the original's does.",
                file=TOKENIZER,
                subject="add_bos_token",
            )
