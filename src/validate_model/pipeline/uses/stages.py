"""``--serving`` and ``--need``: test each use (server feature) on the runtime's own code."""

import contextlib
import json
from collections.abc import Iterator, Sequence

from validate_model.analysis.commands.conversations import why_server_is_down
from validate_model.analysis.commands.outcomes import (
    CommandChecked,
    CommandRaised,
    Generated,
    HeldConversation,
    NoConversation,
    RereadCure,
)
from validate_model.analysis.diagnosis.causes import LoadResult
from validate_model.analysis.memory.footprint import ServingCosts
from validate_model.analysis.repo.tokenizer_files import UnusableTemplate
from validate_model.analysis.splits import Splits
from validate_model.analysis.uses import TriedUse, UseOutcome
from validate_model.loaders.targets import Target
from validate_model.pipeline import needs
from validate_model.pipeline.session import Session
from validate_model.pipeline.stage import skip, stage
from validate_model.pipeline.stages.commands.twin_runs import run_on_twin
from validate_model.pipeline.stages.drafts import ExaminedDraft
from validate_model.pipeline.uses import DECLARED_USES
from validate_model.rules.judging import errors_in
from validate_model.runtimes.registry import Runtime
from validate_model.schema.commands import Command, command_named, server_of
from validate_model.schema.errors import CannotCheck
from validate_model.schema.evidence import Evidence
from validate_model.schema.options import WAYS_TO_SPLIT, Options
from validate_model.schema.results import Measurements, Stage
from validate_model.schema.workload import Workload
from validate_model.worker.protocol.cache_trials import UseName
from validate_model.worker.protocol.conversation import MUCH_REREAD, Conversation, Topic
from validate_model.worker.protocol.rare_requests import RareRequest


def _has_uses_to_try(evidence: Evidence) -> bool:
    return bool(evidence[Workload].tried_uses) and needs.is_model(evidence)


def _topics(evidence: Evidence) -> list[Topic]:
    """List the parts of the test conversation that the requested uses are judged from."""
    workload = evidence[Workload]
    names = (name for name in workload.tried_uses if name not in workload.switched_off)
    return list(dict.fromkeys(t for name in names for t in DECLARED_USES[name][0].topics))


def _starts_a_server(evidence: Evidence) -> bool:
    command = evidence.get(Command)
    is_wanted = bool(_topics(evidence)) or bool(command and command.job == "serve")
    if command and command.job == "serve" and not evidence.get(CommandChecked):
        return False  # the command's own stage says why
    return is_wanted and needs.generates(evidence) and evidence[Runtime].is_executed


@stage(
    "serving",
    applies=_starts_a_server,
    needs=needs.model_loads,
    reported=False,
    yields=(HeldConversation, NoConversation, RereadCure, CommandRaised, Generated),
)
def hold_conversation(session: Session, evidence: Evidence) -> Iterator[object]:
    """Start the user's server, or else the runtime's own, on a twin, and send requests."""
    users = evidence.get(Command)
    users = users if users and users.job == "serve" else None
    try:
        command = users or _own_server(evidence)
        conversation = converse(session, evidence, command, _topics(evidence))
    except CannotCheck as obstacle:
        yield NoConversation(obstacle)
        if users:
            yield skip("command", obstacle, evidence.runtime)
        return
    yield HeldConversation(command, conversation)
    if reread := conversation.reread:
        yield Measurements(reread_share=round(reread.share, 3))
    if not users:
        return
    if down := why_server_is_down(conversation):
        yield CommandRaised(command, *down)
        return
    yield Generated(command, conversation.effects, should_quantize=True)
    if reread and reread.share > MUCH_REREAD:
        yield from _reread_cures(session, evidence, command, conversation)


def _own_server(evidence: Evidence) -> Command:
    """The command that starts the runtime's server with its defaults."""
    runtime = evidence[Runtime]
    if (name := server_of(runtime.name)) is None:
        raise CannotCheck(f"{runtime.name} has no server")
    if evidence[Target].depth == "config":
        raise CannotCheck(evidence[Target].way_to("headers"))
    trusts = evidence[Options].trust_remote_code
    return command_named(name, ["--model", "model", *(["--trust-remote-code"] if trusts else [])])


def converse(
    session: Session,
    evidence: Evidence,
    command: Command,
    topics: list[Topic],
    rare: Sequence[RareRequest] = (),
) -> Conversation:
    """Start a server on a twin, and send the requests of ``topics`` and the ``rare`` requests."""
    template = evidence.get(UnusableTemplate)
    is_broken = needs.usable_tokenizer(evidence) is None or (template and template.kind != "absent")
    if is_broken and evidence[Target].depth != "config":
        raise CannotCheck("the tokenizer or template is broken", "blocked")
    worker, name = session.workers(evidence).worker, command.declared.model_in_requests
    return run_on_twin(
        session,
        evidence,
        command,
        lambda run: worker.converse(run, name, topics, list(rare)),
        lambda conversation: conversation.failure or conversation.logged,
    )


def _reread_cures(
    session: Session, evidence: Evidence, command: Command, conversation: Conversation
) -> Iterator[RereadCure]:
    """Yield a tested change to the command that stops the server from prefilling prompts again."""
    if conversation.reread_cure:
        (settings, reread), flag = conversation.reread_cure, command.declared.template_settings_flag
        text = json.dumps(settings)
        change = f"Send `chat_template_kwargs: {text}` with each request"
        change = f"Pass `{flag} '{text}'`" if flag else change
        cost = " (the model then does not think)" * (conversation.template.switch in settings)
        yield RereadCure(change + cost, reread)
        return
    for word in command.declared.caching_cures:
        with contextlib.suppress(CannotCheck):
            again = converse(session, evidence, command.with_word(word), ["system", "tools"])
            if again.reread and again.reread.share <= MUCH_REREAD:
                verb = "Pass" if word.startswith("-") else "Set"
                yield RereadCure(f"{verb} `{word}`", again.reread)
                return


@stage("serving", applies=_has_uses_to_try, reported=False, yields=(TriedUse, ServingCosts, Splits))
def try_uses(session: Session, evidence: Evidence) -> Iterator[object]:
    """Try each use that was asked for, and yield its outcome."""
    workload, runtime = evidence[Workload], evidence[Runtime]
    names = workload.tried_uses
    if not runtime.task.generates:
        absent = UseOutcome("absent", "it is no chat model", "Ask for uses of chat models only.")
        yield from (TriedUse(name, absent) for name in names)
        if workload.ranks:
            whole = UseOutcome("absent", f"{runtime.name} splits no such model")
            yield Splits(workload.ranks, whole, whole)
        return
    outcomes = {name: _outcome(session, evidence, name) for name in names}
    for name, outcome in outcomes.items():
        yield TriedUse(name, outcome, DECLARED_USES[name][0].workaround)
    if workload.ranks:
        yield Splits(workload.ranks, outcomes["shard"], outcomes["pipeline"])
    quantizes, draft = workload.kv_bits or workload.kv_group_size, evidence.get(ExaminedDraft)
    yield ServingCosts(
        outcomes["kv-quant"].quantized if quantizes else (),
        draft.evidence.get(LoadResult) if draft else None,
    )
    yield from _report_entries(outcomes, evidence)


def _outcome(session: Session, evidence: Evidence, name: UseName) -> UseOutcome:
    if name in evidence[Workload].switched_off:
        return UseOutcome("absent", "the command does not ask for it")
    try:
        outcome = DECLARED_USES[name][1](session, evidence)
    except CannotCheck as obstacle:
        return UseOutcome("unchecked", str(obstacle), code=obstacle.code)
    is_said_already = outcome.server_is_down and bool(evidence.all(CommandRaised))
    return outcome._replace(reason="the server does not work") if is_said_already else outcome


def _report_entries(outcomes: dict[UseName, UseOutcome], evidence: Evidence) -> Iterator[Stage]:
    """Yield the serving stage's report entries.

    The stage is missed if a required use could not be checked, or if no use could.
    """
    workload = evidence[Workload]
    unchecked = {name: one for name, one in outcomes.items() if one.status == "unchecked"}
    for name, outcome in unchecked.items():
        if name in (*workload.needed_uses, *WAYS_TO_SPLIT):
            yield skip("serving", f"{name}: {outcome.reason}", evidence.runtime, code=outcome.code)
    if len(unchecked) < len(outcomes):
        yield Stage(name="serving", status="ran", runtime=evidence.runtime)
    elif workload.tries_every_use and not errors_in(evidence):
        first = next(iter(unchecked.values()))
        yield skip(
            "serving", f"no use was tried: {first.reason}", evidence.runtime, code=first.code
        )
