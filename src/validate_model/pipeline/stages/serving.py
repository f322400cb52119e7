"""``--serving`` and ``--need``: each way of using the model, on the runtime's own code."""

from collections.abc import Iterator
from dataclasses import replace

from validate_model.analysis.diagnosis.causes import LoadResult, PreparedJob
from validate_model.analysis.memory.footprint import ServingCosts, positions
from validate_model.analysis.memory.long_replies import long_reply_outcome
from validate_model.analysis.repo.tokenizer_files import Tokenizer, UnusableTemplate
from validate_model.analysis.splits import Splits, split_outcome
from validate_model.analysis.twin.shrinking import WINDOW, ordinary_ids
from validate_model.analysis.uses import TriedUse, UseOutcome, judge_observation
from validate_model.loaders.targets import Target
from validate_model.pipeline import needs
from validate_model.pipeline.session import Session
from validate_model.pipeline.stage import skip, stage
from validate_model.pipeline.stages import own_twin
from validate_model.pipeline.stages.memory import build_of
from validate_model.rules.judging import errors_in
from validate_model.runtimes.registry import Runtime
from validate_model.schema.config_reading import ParsedConfig
from validate_model.schema.errors import CannotCheck
from validate_model.schema.evidence import Evidence
from validate_model.schema.options import WAYS_TO_SPLIT
from validate_model.schema.results import Stage
from validate_model.schema.snapshot import INDEX
from validate_model.schema.workload import Workload
from validate_model.worker.protocol import Job, Observation, UseName
from validate_model.worker.protocol.graphs import RankShare

_OF_THE_CHAT = ("system", "tools", "thinking")
_ON_THE_TWIN = ("batch", "draft", "prompt-cache", "long-reply")


def _has_uses_to_try(evidence: Evidence) -> bool:
    return bool(evidence[Workload].tried_uses) and needs.is_model(evidence)


@stage("serving", applies=_has_uses_to_try, reported=False, yields=(TriedUse, ServingCosts, Splits))
def try_uses(session: Session, evidence: Evidence) -> Iterator[object]:
    """Try each use that was asked for, and yield its outcome."""
    workload, draft = evidence[Workload], None
    names = workload.tried_uses
    if not evidence[Runtime].task.generates:
        absent = UseOutcome("absent", "it is no chat model", "Ask for uses of chat models only.")
        yield from (TriedUse(name, absent) for name in names)
        if workload.ranks:
            whole = UseOutcome("absent", f"{evidence[Runtime].name} splits no such model")
            yield Splits(workload.ranks, whole, whole)
        return
    unused = UseOutcome("absent", "the command does not ask for it")
    outcomes = {name: unused for name in names if name in workload.switched_off}
    outcomes |= _outcomes(session, evidence, [name for name in names if name not in outcomes])
    if workload.draft_model:
        try:
            draft = _examined_draft(session, evidence, workload.draft_model)
            if outcomes["draft"].status == "works":
                outcomes["draft"] = _beside_draft(session, evidence, draft)
        except CannotCheck as obstacle:
            outcomes["draft"] = UseOutcome("unchecked", str(obstacle), code=obstacle.code)
    outcomes |= _without_batching(evidence[Runtime], workload)
    yield from (TriedUse(name, outcomes[name]) for name in names)
    if workload.ranks:
        yield Splits(workload.ranks, outcomes["shard"], outcomes["pipeline"])
    quantizes = workload.kv_bits or workload.kv_group_size
    yield ServingCosts(
        outcomes["kv-quant"].quantized if quantizes else (), draft[LoadResult] if draft else None
    )
    unchecked = {n: outcomes[n].reason for n in names if outcomes[n].status == "unchecked"}
    for name in (name for name in unchecked if name in (*workload.needed_uses, *WAYS_TO_SPLIT)):
        yield skip(
            "serving", f"{name}: {unchecked[name]}", evidence.runtime, code=outcomes[name].code
        )
    if len(unchecked) < len(names):
        yield Stage(name="serving", status="ran", runtime=evidence.runtime)
    elif workload.tries_every_use and not errors_in(evidence):
        yield skip(
            "serving",
            f"no use was tried: {unchecked[names[0]]}",
            evidence.runtime,
            code=outcomes[names[0]].code,
        )


def _outcomes(
    session: Session, evidence: Evidence, names: list[UseName]
) -> dict[UseName, UseOutcome]:
    """Try the uses in groups that share a model. An obstacle leaves its own group unchecked."""
    outcomes: dict[UseName, UseOutcome] = {}
    for members, attempt in (
        *(((name,), _of_the_chat) for name in _OF_THE_CHAT),
        (_ON_THE_TWIN, _on_the_twin),
        (("kv-quant",), _quantized),
        (WAYS_TO_SPLIT, _split),
    ):
        group = [name for name in names if name in members]
        try:
            outcomes.update(
                zip(group, attempt(session, evidence, group) if group else (), strict=True)
            )
        except CannotCheck as obstacle:
            outcomes.update(
                dict.fromkeys(group, UseOutcome("unchecked", str(obstacle), code=obstacle.code))
            )
    return outcomes


def _without_batching(runtime: Runtime, workload: Workload) -> dict[UseName, UseOutcome]:
    """The outcomes that follow where an option makes the server take one request at a time."""
    if not runtime.is_executed:
        return {}
    for name in runtime.execution.unbatched_with:
        if getattr(workload, name):
            flag = f"`--{name.replace('_', '-')}`"
            reason = f"with {flag}, the server takes one request at a time"
            return {
                "batch": UseOutcome("absent", reason, f"Serve it without {flag}."),
                "long-reply": UseOutcome(
                    "works", "the server does not batch, and so leaks nothing"
                ),
            }
    return {}


def _split(session: Session, evidence: Evidence, names: list[UseName]) -> list[UseOutcome]:
    load, target = _model(evidence), evidence[Target]
    if evidence[Runtime].name != "mlx-lm":
        raise CannotCheck("a split is tried on mlx-lm only")
    index = target.snapshot.contents.get(INDEX)
    stored = None if index is None else index.decode(errors="replace")
    stored = "" if load.job.tensors is None else stored
    worker, ranks = session.workers(evidence).worker, evidence[Workload].machines or 2
    build = build_of(load)
    return [
        split_outcome(
            RankShare(name, ranks), lambda share: worker.split(load.job, build, share, stored)
        )
        for name in names
    ]


def _model(evidence: Evidence, *, in_an_app: bool = False) -> LoadResult:
    runtime = evidence[Runtime]
    if not (runtime.is_executed or (in_an_app and runtime.profile.read_from)):
        raise CannotCheck(f"{runtime.name} is not run here")
    if not needs.model_loads(evidence):
        raise runtime.obstacle or CannotCheck("the model does not load", "blocked")
    return evidence[LoadResult]


def _of_the_chat(session: Session, evidence: Evidence, names: list[UseName]) -> list[UseOutcome]:
    template = evidence.get(UnusableTemplate)
    broken = template and template.kind != "absent"
    if broken or needs.usable_tokenizer(evidence) is None or not evidence[Runtime].is_executed:
        _model(evidence)
        lone = evidence[Target].depth == "config"
        raise CannotCheck(
            "needs --depth headers" if lone else "the tokenizer or template is broken"
        )
    job = (evidence.get(LoadResult) or evidence[PreparedJob]).job
    if early := session.early_tokenizers.get(job.folder):
        return [judge_observation(early.worker.chat_use(early.job, name)) for name in names]
    return [
        judge_observation(session.workers(evidence).worker.chat_use(job, name)) for name in names
    ]


def _quantized(session: Session, evidence: Evidence, _: list[UseName]) -> list[UseOutcome]:
    job, settings = _model(evidence, in_an_app=True).job, evidence[Workload].cache_quantization
    if backend := evidence[Runtime].execution.with_kv_bits:
        if "vision_config" in job.config:
            return [UseOutcome("crashes", "it refuses a quantized cache for any vision model")]
        job = replace(job, backend=backend)
    start = needs.quantized_kv_start(evidence)
    return [
        judge_observation(
            session.workers(evidence).worker.quantized_cache(job, *settings), start=start
        )
    ]


def _on_the_twin(session: Session, evidence: Evidence, names: list[UseName]) -> list[UseOutcome]:
    behaviour = _model(evidence).attempt.behaviour
    window = min(behaviour.windows if behaviour else (), default=None)

    def attempt(twin: Job, _: object) -> list[UseOutcome]:
        ids = ordinary_ids(twin.config, WINDOW + 5)
        seen = session.workers(evidence).worker.twin_uses(twin, names, ids)
        return [judged_at_full_size(one) for one in seen]

    def judged_at_full_size(seen: Observation) -> UseOutcome:
        workload = evidence[Workload]
        if seen.seen == "buffers-pile-up":
            return long_reply_outcome(seen, evidence[LoadResult].attempt, _reach(evidence))
        prompt, reply = workload.context_length, workload.reply_tokens
        reach = prompt + reply if prompt and reply else 0
        if seen.seen == "long-draft-differs" and 0 < reach < (window or 0):
            return UseOutcome("works", "the reply ends within the sliding window")
        return judge_observation(seen, window=window)

    return own_twin.with_twin(session, evidence, attempt)


def _reach(evidence: Evidence) -> int | None:
    """The length that a reply has to reach."""
    return evidence[Workload].context_length or positions(evidence[ParsedConfig])


def _examined_draft(session: Session, evidence: Evidence, name: str) -> Evidence:
    runtime, opened = evidence[Runtime], session.open_related(name, "the draft", "headers")
    _model(evidence)
    if opened.is_adapter:
        raise CannotCheck(f"the draft {name} cannot be read: it is an adapter, and no whole model")
    draft = session.examine_related(opened, [runtime]).about(runtime.label)
    if (
        not needs.has_tensors(draft)
        or draft.get(LoadResult) is None
        or draft.get(Tokenizer) is None
    ):
        why = next((error.message for error in errors_in(draft)), "it is no whole model")
        raise CannotCheck(f"the draft {name} cannot be read: {why}")
    return draft


def _beside_draft(session: Session, evidence: Evidence, draft: Evidence) -> UseOutcome:
    name = draft[Target].snapshot.name
    if crash := next((error for error in errors_in(draft) if error.effect == "crash"), None):
        return UseOutcome("crashes", f"in the draft {name}, {crash.message}", crash.fix)
    if needs.usable_tokenizer(evidence) is None:
        raise CannotCheck("comparing the vocabularies needs the model's tokenizer")
    return judge_observation(
        session.workers(evidence).worker.vocabularies(
            evidence[LoadResult].job, draft[LoadResult].job
        )
    )
