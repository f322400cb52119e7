"""Rules for the chat template, the stop tokens and the sampling settings."""

import difflib
import re
from collections.abc import Iterator
from dataclasses import replace

from validate_model.analysis.diagnosis.causes import PreparedJob
from validate_model.analysis.repo.key_names import text_section
from validate_model.analysis.repo.tokenizer_files import Tokenizer, UnusableTemplate
from validate_model.loaders.targets import Target
from validate_model.rules.common import token_ids
from validate_model.rules.rule import Claim, Rule, with_fix_hint
from validate_model.runtimes.registry import Runtime
from validate_model.schema.edits import AddFile, SetKeys, StripByteOrderMark
from validate_model.schema.problems import dotted, show_value, value_at
from validate_model.schema.results import Severity
from validate_model.schema.snapshot import (
    CHAT_TEMPLATE,
    CONFIG,
    GENERATION_CONFIG,
    TOKENIZER_CONFIG,
    Snapshot,
    template_file,
)
from validate_model.worker.protocol import EngineDifference, SamplingFault
from validate_model.worker.protocol.tokenizers import ChatFacts, TokenizerFacts

_CHAT_MODEL_NAME = re.compile(r"(?<![a-z])(instruct|chat(?![-_ ]?templ)|it$|it(?=-))(?![a-z])")
_ROLE_MARKER = re.compile(r"<\|(system|user|assistant|prompter|model|human|bot)\|>", re.IGNORECASE)
_TEMPLATE_KEY = "chat_template"


def _repo_basename(name: str) -> str:
    return name.partition("@")[0].rstrip("/").rpartition("/")[2]


TEMPLATE_BROKEN = Rule(
    "template-broken",
    "error",
    "crash",
    "The chat template fails to render, never ends, or holds a byte order mark.",
    "Fix the template, or copy it from the original model.",
    in_chat=True,
    repaired_by="--fix",
)


@TEMPLATE_BROKEN.check
def template_is_empty_or_endless(template: UnusableTemplate, target: Target) -> Iterator[Claim]:
    file = template_file(target.snapshot)
    if template.kind == "empty":
        yield Claim(f"`{file}` is empty", None, file, _TEMPLATE_KEY, general=True)
    elif template.kind == "endless":
        message = f"the chat template does not finish rendering one message: {template.reason}"
        yield Claim(message, None, file, _TEMPLATE_KEY)


@TEMPLATE_BROKEN.check
def template_fails_to_render(chat: ChatFacts, target: Target) -> Iterator[Claim]:
    file = template_file(target.snapshot)
    if chat.failure:
        yield Claim(
            f"the chat template fails on a single user message: {chat.failure}",
            None,
            file,
            _TEMPLATE_KEY,
        )
    if chat.has_byte_order_mark:
        message = (
            "the chat template holds a byte order mark (BOM), which puts junk tokens in every "
            "prompt"
        )
        claim = Claim(
            message,
            "Delete the `\\ufeff` from the template.",
            file,
            _TEMPLATE_KEY,
            effect="wrong-output",
        )
        fix = "Save it as UTF-8 without one; `--fix` does so."
        yield (
            replace(claim, fix=fix, edits=(StripByteOrderMark(file),))
            if file == CHAT_TEMPLATE
            else claim
        )
    if chat.later_failure and chat.keeps_user_text:
        yield Claim(
            f"the chat template fails from the second turn on: {chat.later_failure}",
            None,
            file,
            _TEMPLATE_KEY,
        )


_CHAT_DESCRIPTIONS = {
    "message": "a single user message",
    "turns": "several turns",
    "system": "a system message",
    "tools": "a chat with a tool call",
}


@TEMPLATE_BROKEN.check
def template_fails_in_other_engine(found: EngineDifference, target: Target) -> Iterator[Claim]:
    if found.error:
        message = (
            f"under minijinja, the chat template fails on {_CHAT_DESCRIPTIONS[found.chat]}: "
            f"{found.error}"
        )
        fix = "Rewrite that construct, or give the runtime another template."
        severity: Severity = "error" if found.chat in ("message", "turns") else "warning"
        yield Claim(message, fix, template_file(target.snapshot), _TEMPLATE_KEY, severity=severity)


TEMPLATE_DIFFERS = Rule(
    "template-differs",
    "warning",
    "wrong-output",
    "The runtime's template engine writes another prompt than Jinja2, which the model was trained "
    "on.",
    "Rewrite that part so that both agree; `tojson` writes a value alike in each.",
)


@TEMPLATE_DIFFERS.check
def other_engine_renders_otherwise(found: EngineDifference, target: Target) -> Iterator[Claim]:
    if not found.error:
        message = (
            f"for {_CHAT_DESCRIPTIONS[found.chat]}, {found.engine} writes "
            f"{show_value(found.written)} where Jinja2 writes {show_value(found.meant)}"
        )
        fix = None
        if found.engine == "swift-jinja":
            fix = "Remove the whitespace around the template's comments, and at its start and end."
        yield Claim(message, fix, template_file(target.snapshot), _TEMPLATE_KEY)


TEMPLATE_DROPS_TEXT = Rule(
    "template-drops-text",
    "error",
    "wrong-output",
    "The rendered prompt does not contain the user's message.",
    "Make the template write `message['content']`.",
    in_chat=True,
)


@TEMPLATE_DROPS_TEXT.check
def template_drops_a_message(chat: ChatFacts, target: Target) -> Iterator[Claim]:
    file = template_file(target.snapshot)
    if not chat.keeps_user_text:
        message = "the chat template drops the user's text from the prompt"
        yield Claim(message, None, file, _TEMPLATE_KEY, effect=None if chat.ids else "crash")
    elif not (chat.keeps_later_turns or chat.later_failure):
        message = "from the second turn on, the chat template drops the user's or the model's text"
        yield Claim(message, None, file, _TEMPLATE_KEY, severity="warning")


TEMPLATE_TOKEN = Rule(
    "template-token",
    "error",
    "wrong-output",
    "The chat template misspells a special token, so the model sees plain text there.",
    "Correct the spelling in the template.",
    in_chat=True,
)


def _find_misspelt_token(chat: ChatFacts, facts: TokenizerFacts) -> tuple[str, str] | None:
    tokens = [text for text, _ in facts.added.values()]
    close = ((m, difflib.get_close_matches(m, tokens, 1, cutoff=0.85)) for m in chat.split_markers)
    return next(((marker, matches[0]) for marker, matches in close if matches), None)


@TEMPLATE_TOKEN.superseding("stop-token")
def template_misspells_special_token(
    chat: ChatFacts, tokenizer: Tokenizer, target: Target
) -> Iterator[Claim]:
    if misspelt := _find_misspelt_token(chat, tokenizer.facts):
        marker, token = misspelt
        message = f"the chat template writes `{marker}`, which is no token; `{token}` is"
        yield Claim(
            message, f"Write `{token}` in the template.", template_file(target.snapshot), marker
        )


@TEMPLATE_TOKEN.check
def template_writes_foreign_token(
    chat: ChatFacts, tokenizer: Tokenizer, target: Target
) -> Iterator[Claim]:
    # Some templates mark roles in plain text, and their models were trained that way, so role
    # markers are not reported.
    foreign = [
        m for m in chat.split_markers if m.startswith("<|") and not _ROLE_MARKER.fullmatch(m)
    ]
    has_such = any(text.startswith("<|") for text, _ in tokenizer.facts.added.values())
    if foreign and has_such and not _find_misspelt_token(chat, tokenizer.facts):
        message = f"the chat template writes `{foreign[0]}`, which is no token of this tokenizer"
        file = template_file(target.snapshot)
        yield Claim(message, "Use the model's own template.", file, foreign[0], severity="warning")


TEMPLATE_MISSING = Rule(
    "template-missing",
    "warning",
    "wrong-output",
    "A model named as tuned for chat has no chat template that the runtime reads.",
    "Add the template as `chat_template.jinja`.",
    repaired_by="--fix",
)


@TEMPLATE_MISSING.check
def chat_model_lacks_template(
    template: UnusableTemplate, target: Target, staged: PreparedJob, runtime: Runtime
) -> Iterator[Claim]:
    if template.kind != "absent":
        return
    names = map(
        _repo_basename, (target.original_name, str(staged.job.config.get("_name_or_path", "")))
    )
    tuned = [
        name
        for name in names
        if _CHAT_MODEL_NAME.search(name.lower()) and "base" not in name.lower()
    ]
    if (file := "chat_template.json") in target.snapshot.sizes:
        message = f"the chat template is only in `{file}`, which {runtime.name} does not read"
        claim = Claim(message, None, file, _TEMPLATE_KEY)
        if isinstance(text := target.snapshot.json(file).get("chat_template"), str):
            fix = with_fix_hint(TEMPLATE_MISSING.fix, certain=True)
            claim = replace(claim, fix=fix, edits=(AddFile(CHAT_TEMPLATE, text),))
        yield claim
    elif tuned:
        message = f"`{tuned[0]}` is named as tuned for chat, but has no chat template"
        yield Claim(message, None, TOKENIZER_CONFIG, _TEMPLATE_KEY)


STOP_TOKEN = Rule(
    "stop-token",
    "error",
    "wrong-output",
    "The token that ends a turn is not among the stop ids, so generation runs on.",
    "Add its id to `eos_token_id` in `generation_config.json`.",
    in_chat=True,
    repaired_by="--fix",
)


@STOP_TOKEN.superseding("special-token")
def turn_ends_in_no_stop_id(
    chat: ChatFacts, tokenizer: Tokenizer, target: Target, runtime: Runtime
) -> Iterator[Claim]:
    if chat.turn_end is None or not tokenizer.facts.stop_ids.isdisjoint(chat.turn_end):
        return
    claim = _missing_stop_token_claim(chat, tokenizer.facts, target.snapshot, runtime)
    # Base models often ship the template of their tuned sibling, but not its stop ids.
    name = _repo_basename(target.original_name).lower()
    if _CHAT_MODEL_NAME.search(name):
        yield claim
    elif re.search(r"[-_](base|pt|pretrain)\b", name):
        yield replace(claim, severity="info", fix=STOP_TOKEN.fix, edits=())
    elif re.search(r"-\d[\d.]*[bm]\b", name):
        # The name states a size, as a published model's does, but not "instruct", so this may be a
        # base model.
        message = f"{claim.message}. That matters only if the model is tuned for chat"
        yield replace(claim, severity="warning", message=message)
    else:
        yield claim


@STOP_TOKEN.check
def text_sections_stop_id_is_not_read(
    tokenizer: Tokenizer, target: Target, runtime: Runtime
) -> Iterator[Claim]:
    snapshot, facts = target.snapshot, tokenizer.facts
    config = snapshot.json(CONFIG)
    stated_above = (snapshot.json(file).get("eos_token_id") for file in (CONFIG, GENERATION_CONFIG))
    if not runtime.task.generates or any(map(token_ids, stated_above)):
        return
    key = (*text_section(config), "eos_token_id")
    lost = [token for token in token_ids(value_at(config, key)) if token not in facts.stop_ids]
    # Only an added token counts, since an ordinary token as `eos_token_id` is a default that nobody
    # chose.
    if (token := next((token for token in lost if token in facts.added), None)) is not None:
        message = (
            f"`{dotted(key)}` names `{facts.added[token][0]}` (id {token}), but {runtime.name} "
            "does not look there, so a reply that ends with it runs on"
        )
        edit = adding_stop(token, facts, snapshot, runtime)
        fix = with_fix_hint(f"Add {token} to `eos_token_id` in `{edit.file}`.", certain=True)
        yield Claim(message, fix, CONFIG, dotted(key), severity="warning", edits=(edit,))


def _missing_stop_token_claim(
    chat: ChatFacts, facts: TokenizerFacts, snapshot: Snapshot, runtime: Runtime
) -> Claim:
    file = template_file(snapshot)
    stops = f"the stop ids are {sorted(facts.stop_ids)} (`eos_token_id`)"
    end = next((token for token in chat.turn_end or () if token in facts.added), None)
    fix = "End each assistant turn in the template with the EOS token."
    if not chat.closes_turn:
        message = f"the chat template does not close an assistant's turn with a stop token; {stops}"
        return Claim(
            message, fix, file, _TEMPLATE_KEY, severity="warning" if end is None else "error"
        )
    if end is None:
        message = (
            f"the chat template ends a turn with {show_value(chat.turn_end_text)}, which holds no "
            "stop "
            f"token; {stops}"
        )
        return Claim(
            message, fix, file, _TEMPLATE_KEY, severity="error" if chat.split_markers else "warning"
        )
    message = (
        f"the chat template ends a turn with `{facts.added[end][0]}` (id {end}), but {stops}, so "
        "generation runs on past the answer"
    )
    edit = adding_stop(end, facts, snapshot, runtime)
    fix = with_fix_hint(f"Add {end} to `eos_token_id` in `{edit.file}`.", certain=True)
    return Claim(message, fix, edit.file, "eos_token_id", edits=(edit,))


def adding_stop(token: int, facts: TokenizerFacts, snapshot: Snapshot, runtime: Runtime) -> SetKeys:
    """The edit that adds a token to the stop ids, in the file where the runtime reads them."""
    file = GENERATION_CONFIG if runtime.loader_behaviour.reads_generation_config else CONFIG
    # `eos_token_id` in generation_config.json replaces the one in config.json, so the edit repeats
    # the existing ids.
    stated = snapshot.json(file).get("eos_token_id", snapshot.json(CONFIG).get("eos_token_id"))
    kept = token_ids(stated) or sorted(facts.stop_ids)
    return SetKeys({("eos_token_id",): [*kept, token]}, file)


GENERATION_SETTING = Rule(
    "generation-setting",
    "error",
    "crash",
    "A setting in `generation_config.json` crashes mlx-lm's sampler, or masks every token.",
    "Correct or remove the setting.",
)


@GENERATION_SETTING.check
def setting_breaks_sampler(fault: SamplingFault, target: Target) -> Iterator[Claim]:
    settings = target.snapshot.json(GENERATION_CONFIG)
    value = f" = {show_value(settings[fault.setting])}" if fault.setting in settings else ""
    outcome = {
        "raised": f"raises {fault.error}",
        "all-masked": "masks every token",
        "inverted": "makes the least likely token the most likely",
    }[fault.seen]
    message = f"sampling with `{fault.setting}`{value} {outcome}"
    yield Claim(
        message,
        None,
        GENERATION_CONFIG,
        fault.setting,
        effect="crash" if fault.seen == "raised" else "wrong-output",
    )
