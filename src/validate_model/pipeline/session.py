"""Take a target through the stages, and account for each one that does not run."""

import importlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar, get_args

from validate_model.analysis.trials import Trials
from validate_model.loaders.opening import open_target
from validate_model.loaders.targets import HubRepo, Target
from validate_model.pipeline.early_tokenizers import EarlyTokenizer
from validate_model.pipeline.scans import Scans
from validate_model.runtimes.client import Client, Downloader, Reference, Transformers, Worker
from validate_model.runtimes.metal import fusion_of, tracing_environment
from validate_model.runtimes.process import (
    DOWNLOADER,
    OURS,
    REFERENCE,
    Environment,
    Process,
    borrowed,
)
from validate_model.runtimes.registry import Runtime, Selection
from validate_model.schema.errors import CannotCheck, UnrunCode, installing
from validate_model.schema.evidence import Evidence
from validate_model.schema.options import Access, Depth, Options, Progress
from validate_model.schema.progress import named, stage_in_words
from validate_model.schema.results import Stage
from validate_model.schema.secrets import reportable
from validate_model.worker.protocol import Wanted
from validate_model.worker.protocol.graphs import Fusion

_DEPTHS = get_args(Depth)
C = TypeVar("C", bound=Client)
F = TypeVar("F", bound=Callable[["Session", Evidence], Iterator[object]])


class Note(NamedTuple):
    """A remark on a stage that ran."""

    text: str


def yields(*kinds: type) -> Callable[[F], F]:
    """Declare the kinds of fact that a stage may yield. Tests hold stages and checks to it."""

    def declare(stage: F) -> F:
        vars(stage)["kinds_of_fact"] = kinds
        return stage

    return declare


def _always(_: Evidence) -> bool:
    return True


@dataclass(frozen=True)
class Plan:
    """One stage. Where it ``applies`` but lacks what it ``needs``, it is reported as missed."""

    name: str
    # Its function, by its place under `stages`. Most checks need few, so each is imported late.
    place: str
    # `files` runs for each runtime too, but is reported once.
    scope: Literal["target", "files", "runtime"]
    depth: Depth = "config"
    needs: Callable[[Evidence], object] = _always
    applies: Callable[[Evidence], object] = _always
    # Stages that are reported later, but run first.
    after: tuple[str, ...] = ()
    # False for one that only adds to the others, and has no entry of its own in the report.
    reported: bool = True
    blocked: str = "blocked by an error in the model"

    @property
    def run(self) -> Callable[["Session", Evidence], Iterator[object]]:
        module, _, name = self.place.rpartition(".")
        return getattr(importlib.import_module(f"{__package__}.stages.{module}"), name)  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Session:
    """What the stages work with, for the length of one check."""

    plans: Sequence[Plan]
    access: Access
    progress: Progress
    cleanup: ExitStack
    scans: Scans
    # By the folder of the job that each is for.
    early_tokenizers: dict[str, EarlyTokenizer] = field(default_factory=dict)

    _processes: dict[Environment, Process] = field(default_factory=dict)

    @contextmanager
    def nested(self) -> Iterator["Session"]:
        """Make a session whose workers and temporary folders go at the end of the block."""
        with ExitStack() as cleanup:
            yield replace(self, cleanup=cleanup, _processes=dict(self._processes))

    def about(self, model: str) -> "Session":
        """Return this session, with progress messages that name another model."""
        return replace(self, progress=named(self.progress, model))

    def process(self, environment: Environment) -> Process:
        if environment not in self._processes:
            self._processes[environment] = self.cleanup.enter_context(borrowed(environment))
        return self._processes[environment]

    def running_workers(self) -> list[Process]:
        return [process for process in self._processes.values() if process.is_ready]

    @property
    def transformers(self) -> Transformers:
        """A worker of our own environment: one that runs already, if any has transformers."""
        running = (
            e
            for e in self._processes
            if e.kind == "ours" and e not in (REFERENCE, DOWNLOADER) and not e.as_metal
        )
        return Transformers(self.process(next(running, OURS)), self.progress, self.access.timeout)

    def trials(self, evidence: Evidence) -> Trials:
        process = self.process(evidence[Runtime].environment)
        return Trials(self._client(Worker, process, evidence[Target]), self.transformers)

    def tracing_worker(self, evidence: Evidence) -> tuple[Worker, Fusion]:
        """A worker in which the runtime builds Metal's graphs, and what its MLX fuses there."""
        environment = evidence[Runtime].environment
        greeting = self.process(environment).greeting()
        process = self.process(tracing_environment(environment, greeting))
        return self._client(Worker, process, evidence[Target]), fusion_of(greeting)

    def reference(self, target: Target) -> Reference:
        if find_spec("torch") is None:
            raise CannotCheck(f"--reference needs torch: {installing('reference')}")
        return self._client(Reference, self.process(REFERENCE), target)

    def _client(self, kind: type[C], process: Process, target: Target) -> C:
        if self.access.trust_remote_code and target.snapshot.names_code:
            self.cleanup.callback(process.retire)  # a repo's code may change the runtime for good
        own = self.about(target.snapshot.name)
        fetch = partial(own._companion, with_weights=target.depth == "weights")
        return kind(process, own.progress, self.access.timeout, fetch)

    def _companion(self, wanted: Wanted, *, with_weights: bool) -> Path:
        from validate_model.loaders.companions import fetch_companion

        offline = self.access.offline
        return fetch_companion(wanted, self._download, offline=offline, with_weights=with_weights)

    def _download(self, *request: Any) -> None:
        Downloader(self.process(DOWNLOADER), self.progress).download(*request)

    def on_disk(self, target: Target, names: Sequence[str]) -> Path:
        """The folder that holds these files, which are downloaded if need be."""
        if target.snapshot.folder:
            return target.snapshot.folder
        if not isinstance(target.location, HubRepo):
            raise CannotCheck("a lone config has no weights")
        from validate_model.loaders import hub_cache

        # The small files come too, so that the cache holds a model that loads offline.
        wanted = [*target.snapshot.contents, *names]
        folder = hub_cache.cached_folder(target.location, target.snapshot, wanted)
        fetch = self.about(target.snapshot.name)._download
        return folder or hub_cache.download(target.location, target.snapshot, wanted, fetch)

    def open_related(self, name: str, role: str, depth: Depth | None) -> Target:
        """Open a second repo, such as a base or a source; ``role`` names it in errors."""
        options = Options(depth=depth, **asdict(self.access))
        try:
            return open_target(name, options, self.about(name).progress)
        except CannotCheck as obstacle:
            raise CannotCheck(f"{role}: {obstacle}") from None

    def examine(
        self, target: Target, options: Options, selection: Selection | None = None
    ) -> Evidence:
        """Take a target through every stage, and return the evidence.

        ``selection`` holds runtimes that are prepared already.
        """
        evidence = Evidence().plus(options, target, *filter(None, [selection]))
        run = self.about(target.snapshot.name)._run
        for scope, group in itertools.groupby(self.plans, lambda plan: plan.scope):
            plans = list(group)
            if scope == "target":
                evidence = run(plans, evidence.about(None))
                continue
            runtimes = evidence[Selection].runtimes
            # Predictions build on the executed runs, so those come first.
            for runtime in sorted(runtimes, key=lambda r: scope == "runtime" and r.profile.basis):
                evidence = run(plans, evidence.about(runtime.label).plus(runtime))
        return evidence.about(None)

    def execute(self, evidence: Evidence) -> Evidence:
        """Run only the stages of the one runtime that the evidence is about."""
        return self._run([plan for plan in self.plans if plan.scope == "runtime"], evidence)

    def _run(self, plans: list[Plan], evidence: Evidence) -> Evidence:
        skipped = []
        for plan in _in_running_order(plans):
            if not plan.applies(evidence):
                continue
            if _is_wanted(plan, evidence) and plan.needs(evidence):
                evidence = evidence.plus(*self._facts(plan, evidence))
            elif plan.reported:
                skipped.append(plan)
        runtime = evidence.get(Runtime)
        missed = (s.reason for s in evidence.all(Stage) if s.missed and s.runtime and not s.blocked)
        obstacle = (runtime and runtime.obstacle) or next(missed, None)
        for plan in sorted(skipped, key=plans.index):
            wanted = _is_wanted(plan, evidence)
            reason = obstacle or plan.blocked if wanted else f"needs --depth {plan.depth}"
            owner = evidence.runtime if plan.scope == "runtime" else None
            entry = skip(plan.name, reason, owner, missed=wanted, blocked=obstacle is None)
            evidence = evidence.plus(entry)
        return evidence

    def _facts(self, plan: Plan, evidence: Evidence) -> Iterator[object]:
        owner, note = evidence.runtime if plan.scope == "runtime" else None, None
        if plan.reported:
            self.progress(f"checking {stage_in_words(plan.name)}")
        try:
            for fact in plan.run(self, evidence):
                if isinstance(fact, Note):
                    note = fact.text
                else:
                    yield fact
        except CannotCheck as obstacle:
            if isinstance(obstacle, UnrunCode):
                yield obstacle
            yield skip(plan.name, str(obstacle), owner)
        else:
            if plan.reported:
                yield Stage(name=plan.name, status="ran", reason=note, runtime=owner)


def skip(
    name: str,
    reason: str,
    runtime: str | None = None,
    *,
    missed: bool = True,
    blocked: bool = False,
) -> Stage:
    return Stage(
        name=name,
        status="skipped",
        reason=reportable(reason),
        runtime=runtime,
        missed=missed,
        blocked=missed and blocked,
    )


def _is_wanted(plan: Plan, evidence: Evidence) -> bool:
    return _DEPTHS.index(plan.depth) <= _DEPTHS.index(evidence[Target].depth)


def _in_running_order(plans: list[Plan]) -> list[Plan]:
    def with_earlier(plan: Plan) -> list[Plan]:
        return [
            *(p for first in plans if first.name in plan.after for p in with_earlier(first)),
            plan,
        ]

    return list(dict.fromkeys(p for plan in plans for p in with_earlier(plan)))
