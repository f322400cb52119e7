"""Findings about the chat template, stop ids and sampling settings."""

import difflib
import re
from collections.abc import Iterator

from validate_model.rules import catalog
from validate_model.schema.evidence import ChatFacts, TokenizerFacts
from validate_model.schema.problems import shown
from validate_model.schema.results import Effect, Finding
from validate_model.schema.snapshot import GENERATION_CONFIG, TOKENIZER_CONFIG, Snapshot

_TUNED = re.compile(r"(?<![a-z])(instruct|chat(?![-_ ]?templ)|it$|it(?=-))(?![a-z])")
_SUBJECT = "chat_template"


def template_file(snapshot: Snapshot) -> str:
    return "chat_template.jinja" if "chat_template.jinja" in snapshot.sizes else TOKENIZER_CONFIG


def missing_template(snapshot: Snapshot, names: list[str], runtime: str) -> Iterator[Finding]:
    if "chat_template.json" in snapshot.sizes:
        message = (
            f"the chat template is only in `chat_template.json`, which {runtime} does not read"
        )
        yield catalog.TEMPLATE_MISSING(message, file="chat_template.json", subject=_SUBJECT)
        return
    for name in (name.partition("@")[0].rstrip("/").rpartition("/")[2] for name in names):
        if _TUNED.search(name.lower()) and "base" not in name.lower():
            message = f"`{name}` is named as tuned for chat, but has no chat template"
            yield catalog.TEMPLATE_MISSING(message, file=TOKENIZER_CONFIG, subject=_SUBJECT)
            return


def chat_findings(chat: ChatFacts, facts: TokenizerFacts, file: str) -> Iterator[Finding]:
    if chat.failure:
        message = f"the chat template fails on a single user message: {chat.failure}"
        yield catalog.TEMPLATE_BROKEN(message, file=file, subject=_SUBJECT)
        return
    if not chat.keeps_user_text:
        message = "the chat template drops the user's text from the prompt"
        effect: Effect | None = None if chat.ids else "crash"
        yield catalog.TEMPLATE_DROPS_TEXT(message, file=file, subject=_SUBJECT, effect=effect)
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
    if chat.turn_end is not None and facts.stop_ids.isdisjoint(chat.turn_end):
        yield _stop_finding(chat, facts, file)


def _stop_finding(chat: ChatFacts, facts: TokenizerFacts, file: str) -> Finding:
    stops = f"the stop ids are {sorted(facts.stop_ids)} (`eos_token_id`)"
    end = next((token for token in chat.turn_end or () if token in facts.added), None)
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
