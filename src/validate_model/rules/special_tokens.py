"""Rules for the BOS, EOS and pad token ids."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from validate_model.analysis.diagnosis.causes import PreparedJob
from validate_model.analysis.prediction.predicted_files import PredictedStops
from validate_model.analysis.repo.tokenizer_files import Tokenizer
from validate_model.loaders.targets import Target
from validate_model.rules.common import token_ids
from validate_model.rules.rule import Claim, Rule
from validate_model.runtimes.registry import Runtime
from validate_model.schema.problems import show_value
from validate_model.schema.snapshot import (
    CONFIG,
    GENERATION_CONFIG,
    TOKENIZER,
    TOKENIZER_CONFIG,
    template_file,
)

# Other publishers use these model types with their own tokenizers, so the BOS token's text is
# checked too.
_LLAMA_FAMILY = ("llama", "mllama", "llama4", "llama4_text", "mistral", "mistral3", "mixtral")
_LLAMA_BOS_TOKENS = ("<s>", "<|begin_of_text|>")


SPECIAL_TOKEN = Rule(
    "special-token",
    "warning",
    "wrong-output",
    "A BOS, EOS or pad id is out of range, or differs between the files.",
    "Make the ids agree with the tokenizer.",
)


@SPECIAL_TOKEN.check
def tokenizer_appends_eos(tokenizer: Tokenizer) -> Iterator[Claim]:
    last = tokenizer.facts.sentence_ids[-1]
    if last in tokenizer.facts.stop_ids and last in tokenizer.facts.added:
        message = (
            "the tokenizer ends every prompt with EOS, so the model takes the text as finished"
        )
        fix = f"Unset `add_eos_token`, and take EOS out of the `post_processor` of `{TOKENIZER}`."
        yield Claim(message, fix, TOKENIZER, "add_eos_token", independent=True)


@SPECIAL_TOKEN.check
def special_id_is_wrong(
    tokenizer: Tokenizer, target: Target, staged: PreparedJob, runtime: Runtime
) -> Iterator[Claim]:
    generation = (
        target.snapshot.json(GENERATION_CONFIG)
        if runtime.loader_behaviour.reads_generation_config
        else {}
    )
    files = {GENERATION_CONFIG: generation, CONFIG: staged.job.config}
    for role, own in tokenizer.facts.special_ids.items():
        key = f"{role}_token_id"
        for file, content in files.items():
            if complaint := _describe_wrong_token_id(role, content.get(key), tokenizer):
                fix = f"Set `{key}` to the tokenizer's {own}." if own is not None else None
                # Generation reads only `eos_token_id`, and only from the first file that sets it.
                read = role == "eos" and not (file == CONFIG and files[GENERATION_CONFIG].get(key))
                yield Claim(
                    f"`{key}` {complaint}",
                    fix,
                    file,
                    key,
                    severity=None if read else "info",
                    general=True,
                )
                break


def _describe_wrong_token_id(role: str, stated: Any, tokenizer: Tokenizer) -> str | None:
    facts, rows, ids = tokenizer.facts, tokenizer.rows, token_ids(stated)
    own = facts.special_ids[role]
    if rows is None:
        return None
    if role == "eos" and isinstance(stated, list) and len(ids) < len(stated):
        return f"is {show_value(stated)}, but only token ids can stop generation"
    if outside := [i for i in ids if i >= rows or (i < 0 and role == "eos")]:
        return f"is {outside[0]:,}, outside the model's {rows:,} tokens"
    ordinary = [i for i in ids if i <= facts.highest_ordinary_id and i not in (own, *facts.added)]
    if role == "eos" and ordinary:
        return f"has {ordinary[0]:,}, which is ordinary text, so generation stops at it"
    if role == "bos" and own is not None and ids and own not in ids:
        return f"is {ids[0]:,}, but the tokenizer's BOS is {own:,}"
    return None


@SPECIAL_TOKEN.check
def predicted_runtime_refuses_stop_id(stops: PredictedStops, target: Target) -> Iterator[Claim]:
    config, tokenizer, key = stops.config, stops.tokenizer, "eos_token_id"
    generation = target.snapshot.json(GENERATION_CONFIG)
    file, stated = (
        (GENERATION_CONFIG, generation.get(key)) if generation else (CONFIG, config.raw.get(key))
    )
    ids = token_ids(stated)
    crash = Claim("", None, file, key, severity="error", effect="crash", independent=True)
    if float in map(type, stated if isinstance(stated, list) else [stated]):
        message = f"`{key}` is {show_value(stated)}, but {config.runtime} decodes integers"
        yield replace(crash, message=message, fix=f"Write it as {show_value(ids)}.")
    if unknown := [
        i for i in ids if i > tokenizer.highest_ordinary_id and i not in tokenizer.added
    ]:
        yield replace(
            crash,
            message=f"`{key}` has {unknown[0]:,}, which is no token; {config.runtime} needs one",
        )


BOS_TOKEN = Rule(
    "bos-token",
    "warning",
    "wrong-output",
    "The BOS token is lost, or given twice.",
    "Add BOS in one place only.",
    shared=True,
)


@BOS_TOKEN.check
def bos_is_lost_or_doubled(
    tokenizer: Tokenizer, target: Target, staged: PreparedJob
) -> Iterator[Claim]:
    facts, chat = tokenizer.facts, tokenizer.chat
    if (bos := facts.special_ids["bos"]) is None:
        return
    if facts.sentence_ids[:2] == (bos, bos):
        yield Claim("the tokenizer adds BOS twice", None, TOKENIZER, "bos_token")
    if chat and chat.ids[:2] == (bos, bos):
        yield Claim(
            "the chat template writes BOS twice",
            None,
            template_file(target.snapshot),
            "chat_template",
        )
    if facts.sentence_ids[0] == bos:
        return
    if facts.file_adds_bos or target.snapshot.json(TOKENIZER_CONFIG).get("add_bos_token") is True:
        asker = f"`{TOKENIZER}`" if facts.file_adds_bos else "`add_bos_token`"
        message = f"{asker} asks for a BOS token, but the tokenizer as loaded adds none"
        fix = f"Make `add_bos_token` and the `post_processor` of `{TOKENIZER}` both add BOS."
        yield Claim(message, fix, TOKENIZER_CONFIG, "add_bos_token")
        return
    kind, text = str(staged.job.config.get("model_type")), facts.added.get(bos, ("",))[0]
    in_chat = bool(chat and bos in chat.ids[:8])
    trained = "gemma" in kind or (kind in _LLAMA_FAMILY and text in _LLAMA_BOS_TOKENS)
    # Before Gemma 4, Gemma's own tokenizers add BOS. Other models may leave BOS to the chat
    # template.
    unlike_original = text == "<bos>" and "gemma" in kind and not kind.startswith("gemma4")
    if unlike_original or (trained and not in_chat):
        message = f"`{kind}` models are trained with `{text}` first, but the tokenizer adds no BOS"
        if in_chat:
            message += " to a prompt that skips the chat template"
        fix = f"Make the `post_processor` of `{TOKENIZER}` add BOS, as the original's does."
        yield Claim(message, fix, TOKENIZER, "add_bos_token")
