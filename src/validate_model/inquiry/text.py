"""The tokenizer stage: text in and out, special ids, the chat template and sampling settings."""

import itertools
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from validate_model.inquiry.case import Case, Run
from validate_model.loaders.worker import Runaway
from validate_model.rules import catalog, chat, tokenizer
from validate_model.rules.config import text_findings
from validate_model.rules.files import unreadable_finding
from validate_model.schema import limits
from validate_model.schema.errors import CannotCheck
from validate_model.schema.evidence import ChatFacts, Failure, TokenizerFacts
from validate_model.schema.json_text import LFS_POINTER, read_object
from validate_model.schema.results import Finding
from validate_model.schema.snapshot import (
    CHAT_TEMPLATE,
    CONFIG,
    GENERATION_CONFIG,
    INDEX,
    TOKENIZER_CONFIG,
    is_small_file,
)

_SETTINGS_FILES = (
    GENERATION_CONFIG,
    CHAT_TEMPLATE,
    "special_tokens_map.json",
    "added_tokens.json",
    TOKENIZER_CONFIG,
)


def check_tokenizer(case: Case, run: Run) -> None:
    facts = _load(case, run)
    if facts is None:
        return
    if tokenizer.is_empty(facts):
        case.add([tokenizer.empty_finding(facts, case.snapshot)], run.name)
        return
    run.tokenizer = facts
    run.chat = _chat(case, run, facts)
    case.add(tokenizer.round_trip_findings(facts), run.name)
    kind = str(run.job.config.get("model_type"))
    case.add(tokenizer.bos_findings(facts, case.json(TOKENIZER_CONFIG), kind, run.chat), run.name)
    stated = case.reading.config.text.vocab_size if case.reading.config else None
    rows = (run.attempt and run.attempt.vocabulary) or stated
    if not isinstance(rows, int) or rows <= 0:
        return
    in_prompts = {*facts.sentence_ids, *facts.stop_ids, *(run.chat.ids if run.chat else ())}
    out_of_range = list(tokenizer.range_findings(facts, rows, in_prompts))
    case.add(out_of_range)
    if facts.highest_ordinary_id >= rows:
        run.tokenizer = None  # every further finding would only repeat that it is the wrong one
        return
    if run.chat:
        found = chat.chat_findings(run.chat, facts, chat.template_file(case.snapshot))
        case.add((chat.weighed_by_name(f, case.model_name) for f in found), run.name)
    if not any(finding.rule == catalog.STOP_TOKEN.name for finding in case.findings):
        files = {GENERATION_CONFIG: case.json(GENERATION_CONFIG), CONFIG: run.job.config}
        case.add(tokenizer.special_id_findings(facts, rows, files))


def check_sampling(case: Case, run: Run) -> None:
    """With the real logits where the pass has run, and else with made-up ones."""
    settings = case.json(GENERATION_CONFIG)
    if run.forward:
        faults = run.forward.sampling_faults
    elif run.tokenizer and run.attempt and run.attempt.vocabulary:
        ids = [token % run.attempt.vocabulary for token in run.tokenizer.sentence_ids]
        faults = case.ask(
            "sampling.faults_without_weights", run.job.folder, ids, run.attempt.vocabulary
        )
    else:
        raise CannotCheck("the model or its tokenizer does not load")
    case.add(chat.sampling_findings(faults, settings), run.name)


def _load(case: Case, run: Run) -> TokenizerFacts | None:
    facts: TokenizerFacts = case.ask("tokenizer.examine", run.job)
    if facts.failure is None and not tokenizer.is_empty(facts):
        case.add(
            f.model_copy(update={"severity": "warning", "effect": "wrong-output"})
            for f in _unreadable(case)
        )
        return facts
    before = len(case.findings)
    case.add(_unreadable(case))
    if _mend_files(case, run):
        facts = case.ask("tokenizer.examine", run.job)
    if facts.failure is None and (len(case.findings) == before or not tokenizer.is_empty(facts)):
        return facts
    if facts.failure and _needs_config_code(case, run, facts.failure):
        case.add([tokenizer.config_code_finding(run.job.config)], run.name)
    elif facts.failure and facts.failure.in_config_class and case.suspects:
        case.suspects = dict.fromkeys(case.suspects, True)
    elif (
        facts.failure and facts.failure.in_config_class and not (run.attempt and run.attempt.clean)
    ):
        return None  # the config's fault is reported already
    elif facts.failure and len(case.findings) == before:
        finding = tokenizer.load_failure(facts.failure, case.snapshot)
        unexplained = finding.rule == catalog.TOKENIZER_BROKEN.name and tokenizer.has_vocabulary(
            case.snapshot
        )
        case.add([(unexplained and _culprit(case, run, facts.failure)) or finding], run.name)
    return None


def _needs_config_code(case: Case, run: Run, failure: Failure) -> bool:
    """Without the repo's class, transformers reads an unknown type with its bare base class."""
    config = run.job.config
    return (
        failure.in_config_class
        and not case.options.trust_remote_code
        and "AutoConfig" in str(config.get("auto_map"))
        and not case.ask("meaning.knows", config.get("model_type"))
    )


def _culprit(case: Case, run: Run, failure: Failure) -> Finding | None:
    """The file, or the key in it, without which the tokenizer loads."""

    def loads_with(name: str, content: dict[str, Any] | None) -> bool:
        path = Path(run.job.folder) / name
        original = path.read_bytes()
        path.unlink()
        if content is not None:
            path.write_text(json.dumps(content))
        facts: TokenizerFacts = case.ask("tokenizer.examine", run.job)
        path.write_bytes(original)
        return facts.failure is None and not tokenizer.is_empty(facts)

    deadline = time.monotonic() + limits.SEARCH_SECONDS
    for name in _SETTINGS_FILES:
        if name in case.snapshot.contents and loads_with(name, None):
            settings = case.json(name)
            for key in itertools.takewhile(lambda _: time.monotonic() < deadline, settings):
                if loads_with(name, {k: v for k, v in settings.items() if k != key}):
                    return tokenizer.setting_failure(failure, name, key)
            return tokenizer.setting_failure(failure, name, None)
    return None


def _unreadable(case: Case) -> Iterator[Finding]:
    for name, reason in case.snapshot.unreadable.items():
        if is_small_file(name, with_code=False) and name != INDEX:
            yield unreadable_finding(name, reason)


def _mend_files(case: Case, run: Run) -> bool:
    """Name the file behind a failed load. True if it was put into standard JSON for another try."""
    mended = False
    readers = [run.runtime.profile, *(runtime.profile for runtime in case.runtimes)]
    for name, data in case.snapshot.contents.items():
        if name in (CONFIG, GENERATION_CONFIG, INDEX):
            continue
        if name.endswith(".json") or data.startswith(LFS_POINTER):
            document = read_object(data)
            flaws = [problem for problem in document.problems if problem.kind != "duplicate"]
            case.add(text_findings(name, flaws, readers))
            if flaws and document.value is not None:
                (Path(run.job.folder) / name).write_text(json.dumps(document.value))
                mended = True
    return mended


def _chat(case: Case, run: Run, facts: TokenizerFacts) -> ChatFacts | None:
    if unusable := chat.unusable_template(case.snapshot):
        case.add([unusable])
        return None
    if not facts.has_template:
        names = [case.model_name, str(run.job.config.get("_name_or_path", ""))]
        case.add(chat.missing_template(case.snapshot, names, run.name), run.name)
        return None
    try:
        rendered: ChatFacts = case.ask(
            "tokenizer.chat", run.job.folder, seconds=limits.TEMPLATE_SECONDS
        )
    except Runaway as runaway:
        message = f"the chat template does not finish rendering one message: {runaway}"
        file = chat.template_file(case.snapshot)
        case.add([catalog.TEMPLATE_BROKEN(message, file=file, subject="chat_template")], run.name)
        return None
    return rendered
