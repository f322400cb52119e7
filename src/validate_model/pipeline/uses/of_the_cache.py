"""Tests of the uses that involve the KV cache.

They compare the model's outputs, and some also fail if a related request to the server failed.
"""

from dataclasses import replace

from validate_model.analysis.commands import conversations
from validate_model.analysis.commands.conversations import WORKS
from validate_model.analysis.commands.outcomes import HeldConversation
from validate_model.analysis.diagnosis.causes import LoadResult
from validate_model.analysis.memory.footprint import positions
from validate_model.analysis.memory.long_replies import long_reply_outcome
from validate_model.analysis.twin.shrinking import WINDOW, ordinary_ids
from validate_model.analysis.uses import UseOutcome
from validate_model.loaders.targets import Target
from validate_model.pipeline import needs
from validate_model.pipeline.session import Session
from validate_model.pipeline.stages.drafts import ExaminedDraft
from validate_model.pipeline.stages.own_twin import with_twin
from validate_model.pipeline.uses.declaring import loaded_model, use
from validate_model.rules.judging import errors_in
from validate_model.runtimes.registry import Runtime
from validate_model.schema.config_reading import ParsedConfig
from validate_model.schema.errors import CannotCheck
from validate_model.schema.evidence import Evidence
from validate_model.schema.options import flag_of
from validate_model.schema.workload import Workload
from validate_model.worker.protocol import Job
from validate_model.worker.protocol.cache_trials import CacheTrial, UseName
from validate_model.worker.protocol.conversation import Topic

_SAME_FAMILY = "Use a draft of the same family, which has the same tokenizer."
_REJECTED_TOKENS_KEPT = "rejected tokens stay in the cache, and greedy output changes"
# A server that prefills more than this share of a prompt again is not using its prompt cache.
_CACHE_UNUSED_SHARE = 0.9


def _on_twin(session: Session, evidence: Evidence, name: UseName) -> CacheTrial:
    def attempt(twin: Job, _: object) -> CacheTrial:
        ids = ordinary_ids(twin.config, WINDOW + 5)
        return session.workers(evidence).worker.twin_use(twin, name, ids)

    loaded_model(evidence)
    return with_twin(session, evidence, attempt)


def _did_not_run(trial: CacheTrial) -> UseOutcome | None:
    """Return the outcome of a trial that crashed or is unsupported; None if the trial ran."""
    if trial.obstacle:
        raise CannotCheck(trial.obstacle)
    if trial.not_offered:
        return UseOutcome("absent", trial.not_offered)
    return UseOutcome("crashes", f"{trial.doing} raises {trial.error}") if trial.error else None


def _failed_request(evidence: Evidence, *topics: Topic) -> UseOutcome | None:
    held = evidence.get(HeldConversation)
    return conversations.first_failed(held.conversation, *topics) if held else None


def _window(evidence: Evidence) -> int | None:
    behaviour = evidence[LoadResult].attempt.behaviour
    return min(behaviour.windows if behaviour else (), default=None)


def _past_the_window(evidence: Evidence) -> str:
    window = _window(evidence)
    return f"past the sliding window of {window:,} tokens" if window else "later on"


def _flag_that_disables_batching(evidence: Evidence) -> str | None:
    runtime, workload = evidence[Runtime], evidence[Workload]
    names = runtime.execution.unbatched_with if runtime.is_executed else ()
    return next((f"`{flag_of(name)}`" for name in names if getattr(workload, name)), None)


@use(
    "batch",
    "Serve one request at a time: `--decode-concurrency 1 --prompt-concurrency 1`.",
    ("batch",),
)
def batch(session: Session, evidence: Evidence) -> UseOutcome:
    """Prompts give together what each gives alone, also where one joins a running batch."""
    if flag := _flag_that_disables_batching(evidence):
        reason = f"with {flag}, the server takes one request at a time"
        return UseOutcome("absent", reason, f"Serve it without {flag}.")
    trial = _on_twin(session, evidence, "batch")
    outcome = _did_not_run(trial)
    if not trial.wrong:
        is_crash = outcome and outcome.status == "crashes"
        return (outcome if is_crash else _failed_request(evidence, "batch") or outcome) or WORKS
    differs = (
        f"in {trial.wrong.case}, one's log-probabilities are "
        f"{trial.wrong.gap:.2g} from those that it gets alone"
    )
    if outcome:
        return outcome._replace(reason=f"{outcome.reason}; {differs}")
    return UseOutcome("wrong", differs)


@use("kv-quant", "Serve it without `--kv-bits`.")
def quantized_cache(session: Session, evidence: Evidence) -> UseOutcome:
    """The full-size model still runs once its cache is quantized."""
    job = loaded_model(evidence, in_an_app=True).job
    if backend := evidence[Runtime].execution.with_kv_bits:
        if "vision_config" in job.config:
            return UseOutcome("crashes", "it refuses a quantized cache for any vision model")
        job = replace(job, backend=backend)
    worker = session.workers(evidence).worker
    trial = worker.quantized_cache(job, *evidence[Workload].cache_quantization)
    if trial.error:
        start, group = needs.quantized_kv_start(evidence), trial.working_group
        when = f"at token {start:,}" if start else "from the first token"
        reason = f"{when}, quantizing the cache raises {trial.error}"
        reason += "; the model has a sliding window" if trial.has_window else ""
        advice = f"Pass `--kv-group-size {group}`: groups of {group} fit this head width."
        return UseOutcome("crashes", reason, advice if group else None)
    done, count = sum(trial.quantized), len(trial.quantized)
    partly = f"{done} of {count} caches are quantized" if done < count else None
    return _did_not_run(trial) or UseOutcome("works", partly, quantized=trial.quantized)


@use("draft", "Serve it without a draft model.")
def draft(session: Session, evidence: Evidence) -> UseOutcome:
    """Greedy output is the same with a draft, whose vocabulary is the model's."""
    workload, trial = evidence[Workload], _on_twin(session, evidence, "draft")
    named = evidence.get(ExaminedDraft)
    if named and named.obstacle:
        raise named.obstacle
    if outcome := _did_not_run(trial):
        return outcome
    outcome = WORKS
    if trial.wrong and not trial.wrong.past_window:
        return UseOutcome("wrong", f"from the first rejected token on, {_REJECTED_TOKENS_KEPT}")
    if trial.wrong:
        prompt, reply = workload.context_length, workload.reply_tokens
        if not (prompt and reply and prompt + reply < (_window(evidence) or 0)):
            return UseOutcome("wrong", f"{_past_the_window(evidence)}, {_REJECTED_TOKENS_KEPT}")
        outcome = UseOutcome("works", "the reply ends within the sliding window")
    return (named and _draft_incompatibility(session, evidence, named.evidence)) or outcome


def _draft_incompatibility(
    session: Session, evidence: Evidence, draft: Evidence
) -> UseOutcome | None:
    name = draft[Target].snapshot.name
    if crash := next((error for error in errors_in(draft) if error.effect == "crash"), None):
        return UseOutcome("crashes", f"in the draft {name}, {crash.message}", crash.fix)
    if needs.usable_tokenizer(evidence) is None:
        raise CannotCheck("comparing the vocabularies needs the model's tokenizer")
    worker = session.workers(evidence).worker
    if not (found := worker.vocabularies(evidence[LoadResult].job, draft[LoadResult].job)):
        return None
    if not found.differing:
        ours, theirs = found.sizes
        reason = f"the draft's vocabulary has {theirs:,} tokens, and the model's {ours:,}"
        return UseOutcome("crashes", reason, _SAME_FAMILY)
    reason = (
        f"the two vocabularies differ in {found.differing:,} tokens, which the runtime does not "
        f"notice: id {found.first_id} is {found.first_tokens[0]!r}, but "
        f"{found.first_tokens[1]!r} in the draft"
    )
    return UseOutcome("wrong", reason, _SAME_FAMILY)


@use(
    "prompt-cache",
    "Only extend a stored prompt; compute any other from its start.",
    ("prompt-cache", "system", "tools"),
)
def prompt_cache(session: Session, evidence: Evidence) -> UseOutcome:
    """A stored prefix gives the same logits. One that is only read again is slow, and not wrong."""
    trial = _on_twin(session, evidence, "prompt-cache")
    if outcome := _did_not_run(trial) or _failed_request(evidence, "prompt-cache"):
        return outcome
    if trial.wrong:
        return UseOutcome("wrong", f"a stored prefix, once {trial.wrong.case}, gives other logits")
    notes = []
    if trial.not_trimmed:
        when = f" {_past_the_window(evidence)}" if trial.not_trimmed == "past-window" else ""
        notes.append(f"its cache can be extended, but not trimmed{when}")
    held = evidence.get(HeldConversation)
    if reread := held and held.conversation.reread:
        notes.append(
            f"the worst turn of an agent's loop reads {reread.share:.0%} of its prompt again"
        )
    is_unused = reread and reread.share > _CACHE_UNUSED_SHARE
    return UseOutcome("absent" if is_unused else "works", "; ".join(notes) or None)


@use("long-reply", "Limit the length of a reply with `max_tokens`.")
def long_reply(session: Session, evidence: Evidence) -> UseOutcome:
    """The server does not run out of Metal's buffers before a reply is as long as it may be."""
    if server_is_down := _failed_request(evidence):
        return server_is_down
    if _flag_that_disables_batching(evidence):
        return UseOutcome("works", "the server does not batch, and so leaks nothing")
    trial = _on_twin(session, evidence, "long-reply")
    reach = evidence[Workload].context_length or positions(evidence[ParsedConfig])
    model = evidence[LoadResult].attempt
    return _did_not_run(trial) or long_reply_outcome(trial.growth, model, reach)
