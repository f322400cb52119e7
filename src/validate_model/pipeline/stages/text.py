"""Stages that check the tokenizer, the chat template and the sampling settings."""

import json
from collections.abc import Generator, Iterator
from dataclasses import replace
from pathlib import Path

from validate_model.analysis.diagnosis.causes import LoadResult, PreparedJob
from validate_model.analysis.diagnosis.suspect_values import ConfirmedProblems, open_suspects
from validate_model.analysis.repo.json_files import JsonFlaw
from validate_model.analysis.repo.stored_weights import ForwardPass
from validate_model.analysis.repo.tokenizer_files import (
    EmptyTokenizer,
    Tokenizer,
    TokenizerFailure,
    UnusableTemplate,
    culprit,
    flawed_files,
    is_empty,
    vocabulary_file,
)
from validate_model.analysis.repo.weight_files import Unreadable
from validate_model.loaders.targets import Target
from validate_model.pipeline import needs
from validate_model.pipeline.session import Session
from validate_model.pipeline.stage import stage
from validate_model.runtimes.client import Worker
from validate_model.runtimes.process import LimitExceeded
from validate_model.runtimes.registry import Runtime, Selection
from validate_model.schema.config_reading import ParsedConfig
from validate_model.schema.evidence import Evidence
from validate_model.schema.json_text import LFS_POINTER
from validate_model.schema.snapshot import CHAT_TEMPLATE, INDEX, Snapshot, is_small_file
from validate_model.worker.protocol import Failure, Job, SamplingFault
from validate_model.worker.protocol.tokenizers import ChatFacts, TokenizerFacts


def _has_logits_and_tokens(evidence: Evidence) -> bool:
    load = evidence.get(LoadResult)
    return bool(needs.usable_tokenizer(evidence) and load and load.attempt.vocabulary)


@stage(
    "tokenizer",
    depth="headers",
    applies=needs.has_tokenizer,
    needs=needs.architecture_is_supported,
    yields=(
        Unreadable,
        JsonFlaw,
        TokenizerFailure,
        ConfirmedProblems,
        EmptyTokenizer,
        UnusableTemplate,
        Tokenizer,
        ChatFacts,
    ),
)
def tokenize(session: Session, evidence: Evidence) -> Iterator[object]:
    """Load the tokenizer, and try it on text and on a chat."""
    load, config = evidence.get(LoadResult), evidence[ParsedConfig].config
    job = load.job if load else evidence[PreparedJob].job
    worker, early = session.workers(evidence).worker, session.early_tokenizers.pop(job.folder, None)
    if early and (first := early.usable_facts(job)):
        session.early_tokenizers[job.folder] = early  # later stages reuse this worker
        worker, job = early.worker, early.job
    else:
        first = worker.tokenizer(job)
    facts = yield from _working_tokenizer(session, evidence, job, first)
    if facts is None:
        return
    chat = None
    if not job.generates:  # an encoder needs no BOS or stop tokens, and decodes nothing
        facts = replace(facts, special_ids={"bos": None})
    else:
        chat = yield from _render_chat_template(worker, job, facts, evidence[Target].snapshot)
    rows = (load and load.attempt.vocabulary) or (config and config.text.vocab_size)
    rows = rows if isinstance(rows, int) and rows > 0 else None
    yield Tokenizer(facts, chat, rows)
    if chat and rows:
        yield chat


def _working_tokenizer(
    session: Session, evidence: Evidence, job: Job, facts: TokenizerFacts
) -> Generator[object, None, TokenizerFacts | None]:
    """Return the facts of a working tokenizer, or else yield why it fails.

    If its files are non-standard JSON, they are rewritten and the tokenizer is loaded again.
    """
    worker, snapshot = session.workers(evidence).worker, evidence[Target].snapshot
    works = facts.failure is None and not is_empty(facts)
    unreadable = [
        n for n in snapshot.unreadable if is_small_file(n, with_code=False) and n != INDEX
    ]
    yield from (Unreadable(name, snapshot.unreadable[name], works) for name in unreadable)
    if works:
        return facts
    flawed = dict(flawed_files(snapshot))
    readers = (evidence[Runtime], *evidence[Selection].runtimes)
    for name, document in flawed.items():
        yield from (JsonFlaw(name, problem, readers) for problem in document.problems)
        if document.value is not None:  # rewrite as standard JSON for a retry
            Path(job.folder, name).write_text(json.dumps(document.value))
    if any(document.value is not None for document in flawed.values()):
        facts = worker.tokenizer(job)
    explained = bool(unreadable or flawed)
    if facts.failure:
        yield from _diagnose_failure(session, evidence, job, facts.failure, explained=explained)
    elif not is_empty(facts):
        return facts
    elif not explained:
        yield EmptyTokenizer(facts)
    return None


def _diagnose_failure(
    session: Session, evidence: Evidence, job: Job, failure: Failure, *, explained: bool
) -> Iterator[object]:
    workers, snapshot, load = (
        session.workers(evidence),
        evidence[Target].snapshot,
        evidence.get(LoadResult),
    )
    suspects = open_suspects([evidence], evidence[ParsedConfig])
    # Without the repo's class, transformers reads an unknown type with its bare base class.
    unrun_class = "AutoConfig" in str(job.config.get("auto_map")) and not job.trust_remote_code
    if (
        failure.in_config_class
        and unrun_class
        and not workers.transformers.knows(job.config.get("model_type"))
    ):
        yield TokenizerFailure(failure, "config-code")
    elif failure.in_config_class and suspects:
        yield ConfirmedProblems(tuple(suspects))
    elif explained or (failure.in_config_class and not (load and load.attempt.clean)):
        return
    elif failure.needs_repo_code or failure.in_config_class:
        yield TokenizerFailure(
            failure, "tokenizer-code" if failure.needs_repo_code else "config-value"
        )
    else:
        file, key = (
            culprit(workers.worker, job, snapshot) if vocabulary_file(snapshot) else (None, None)
        )
        own = key in evidence[Runtime].execution.own_tokenizer_settings
        yield TokenizerFailure(failure, "files", file, key, own)


def _render_chat_template(
    worker: Worker, job: Job, facts: TokenizerFacts, snapshot: Snapshot
) -> Generator[UnusableTemplate, None, ChatFacts | None]:
    template = snapshot.contents.get(CHAT_TEMPLATE)
    if template is not None and template.startswith(LFS_POINTER):
        yield UnusableTemplate("lfs-pointer")
    elif template is not None and not template.strip():
        yield UnusableTemplate("empty")
    elif not facts.has_template:
        yield UnusableTemplate("absent")
    else:
        try:
            return worker.chat(job)
        except LimitExceeded as runaway:
            yield UnusableTemplate("endless", str(runaway))
    return None


@stage(
    "generation",
    depth="headers",
    applies=needs.generates,
    needs=_has_logits_and_tokens,
    yields=(SamplingFault,),
)
def sample(session: Session, evidence: Evidence) -> Iterator[SamplingFault]:
    """Yield the generation settings that break the sampler, on real logits if there are any."""
    if computed := evidence.get(ForwardPass):
        yield from computed.facts.sampling_faults
    elif vocabulary := (load := evidence[LoadResult]).attempt.vocabulary:
        ids = [token % vocabulary for token in evidence[Tokenizer].facts.sentence_ids]
        yield from session.workers(evidence).worker.sampling(load.job, ids, vocabulary)
