"""Findings about the chat template, stop ids and sampling settings."""

import difflib
import re
from collections.abc import Iterator

from validate_model.rules import catalog
from validate_model.schema.evidence import ChatFacts, TokenizerFacts
from validate_model.schema.json_text import LFS_POINTER
from validate_model.schema.problems import shown
from validate_model.schema.results import Effect, Finding
from validate_model.schema.snapshot import (
    CHAT_TEMPLATE,
    GENERATION_CONFIG,
    TOKENIZER_CONFIG,
    Snapshot,
)

_TUNED = re.compile(r"(?<![a-z])(instruct|chat(?![-_ ]?templ)|it$|it(?=-))(?![a-z])")
_ROLE = re.compile(r"<\|(system|user|assistant|prompter|model|human|bot)\|>", re.IGNORECASE)
_SUBJECT = "chat_template"


def template_file(snapshot: Snapshot) -> str:
    return CHAT_TEMPLATE if CHAT_TEMPLATE in snapshot.sizes else TOKENIZER_CONFIG


def _last_part(name: str) -> str:
    return name.partition("@")[0].rstrip("/").rpartition("/")[2]


def weighed_by_name(finding: Finding, target: str) -> Finding:
    """Base models often ship the template of their tuned sibling, but not its stop ids."""
    name = _last_part(target).lower()
    if finding.rule != catalog.STOP_TOKEN.name or _TUNED.search(name):
        return finding
    if re.search(r"[-_](base|pt|pretrain)\b", name):
        return finding.model_copy(update={"severity": "info", "effect": "none"})
    if re.search(r"-\d[\d.]*[bm]\b", name):  # a real model's name, which does not say "instruct"
        message = f"{finding.message}. That matters only if the model is tuned for chat"
        return finding.model_copy(update={"severity": "warning", "message": message})
    return finding


def unusable_template(snapshot: Snapshot) -> Finding | None:
    name = CHAT_TEMPLATE
    if (data := snapshot.contents.get(name)) is None:
        return None
    if data.startswith(LFS_POINTER):
        message = f"`{name}` is a Git LFS pointer, whose text would be every prompt"
        return catalog.LFS_POINTER(message, file=name, subject=name, effect="wrong-output")
    return (
        None
        if data.strip()
        else catalog.TEMPLATE_BROKEN(f"`{name}` is empty", file=name, subject=_SUBJECT)
    )


def missing_template(snapshot: Snapshot, names: list[str], runtime: str) -> Iterator[Finding]:
    if "chat_template.json" in snapshot.sizes:
        message = (
            f"the chat template is only in `chat_template.json`, which {runtime} does not read"
        )
        yield catalog.TEMPLATE_MISSING(message, file="chat_template.json", subject=_SUBJECT)
        return
    for name in map(_last_part, names):
        if _TUNED.search(name.lower()) and "base" not in name.lower():
            message = f"`{name}` is named as tuned for chat, but has no chat template"
            yield catalog.TEMPLATE_MISSING(message, file=TOKENIZER_CONFIG, subject=_SUBJECT)
            return


def chat_findings(chat: ChatFacts, facts: TokenizerFacts, file: str) -> Iterator[Finding]:
    if chat.failure:
        message = f"the chat template fails on a single user message: {chat.failure}"
        yield catalog.TEMPLATE_BROKEN(message, file=file, subject=_SUBJECT)
        return
    if chat.has_byte_order_mark:
        yield catalog.TEMPLATE_BROKEN(
            "the chat template holds a byte order mark (BOM), which puts junk tokens in every "
            "prompt",
            "Save it as UTF-8 without one; `--fix` does so."
            if file == CHAT_TEMPLATE
            else "Delete the `\\ufeff` from the template.",
            file=file,
            subject=_SUBJECT,
            effect="wrong-output",
        )
    if not chat.keeps_user_text:
        message = "the chat template drops the user's text from the prompt"
        effect: Effect | None = None if chat.ids else "crash"
        yield catalog.TEMPLATE_DROPS_TEXT(message, file=file, subject=_SUBJECT, effect=effect)
    elif chat.later_failure:
        message = f"the chat template fails from the second turn on: {chat.later_failure}"
        yield catalog.TEMPLATE_BROKEN(message, file=file, subject=_SUBJECT)
    elif not chat.keeps_later_turns:
        message = "from the second turn on, the chat template drops the user's or the model's text"
        yield catalog.TEMPLATE_DROPS_TEXT(message, file=file, subject=_SUBJECT, severity="warning")
    bos = facts.special_ids["bos"]
    if bos is not None and chat.ids[:2] == (bos, bos):
        yield catalog.BOS_TOKEN("the chat template writes BOS twice", file=file, subject=_SUBJECT)
    tokens = [text for text, _ in facts.added.values()]
    for marker in chat.split_markers:
        if close := difflib.get_close_matches(marker, tokens, 1, cutoff=0.85):
            message = f"the chat template writes `{marker}`, which is no token; `{close[0]}` is"
            fix = f"Write `{close[0]}` in the template."
            yield catalog.TEMPLATE_TOKEN(message, fix, file=file, subject=marker)
            return
    # Some templates mark roles in plain text, and their models were trained on just that.
    foreign = [m for m in chat.split_markers if m.startswith("<|") and not _ROLE.fullmatch(m)]
    if foreign and any(text.startswith("<|") for text in tokens):
        message = f"the chat template writes `{foreign[0]}`, which is no token of this tokenizer"
        yield catalog.TEMPLATE_TOKEN(
            message,
            "Use the model's own template.",
            file=file,
            subject=foreign[0],
            severity="warning",
        )
    if chat.turn_end is not None and facts.stop_ids.isdisjoint(chat.turn_end):
        yield _stop_finding(chat, facts, file)


def _stop_finding(chat: ChatFacts, facts: TokenizerFacts, file: str) -> Finding:
    stops = f"the stop ids are {sorted(facts.stop_ids)} (`eos_token_id`)"
    end = next((token for token in chat.turn_end or () if token in facts.added), None)
    if not chat.closes_turn:
        message = f"the chat template does not close an assistant's turn with a stop token; {stops}"
        fix = "End each assistant turn in the template with the EOS token."
        return catalog.STOP_TOKEN(
            message,
            fix,
            file=file,
            subject=_SUBJECT,
            severity="warning" if end is None else "error",
        )
    if end is None:
        return catalog.STOP_TOKEN(
            f"the chat template ends a turn with {shown(chat.turn_end_text)}, which holds no stop "
            f"token; {stops}",
            "End each assistant turn in the template with the EOS token.",
            file=file,
            subject=_SUBJECT,
            severity="error" if chat.split_markers else "warning",
        )
    return catalog.STOP_TOKEN(
        f"the chat template ends a turn with `{facts.added[end][0]}` (id {end}), but {stops}, so "
        "generation runs on past the answer",
        f"Add {end} to `eos_token_id` in `{GENERATION_CONFIG}`.",
        file=GENERATION_CONFIG,
        subject="eos_token_id",
    )


def sampling_findings(faults: dict[str, str], settings: dict[str, object]) -> Iterator[Finding]:
    for key, fault in faults.items():
        value = f" = {shown(settings[key])}" if key in settings else ""
        yield catalog.GENERATION_SETTING(
            f"sampling with `{key}`{value} {fault}",
            file=GENERATION_CONFIG,
            subject=key,
            effect="crash" if fault.startswith("raises") else "wrong-output",
        )
