"""Run the stages on a target, and record why each skipped stage did not run."""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar, get_args

from validate_model.analysis.workers import Workers
from validate_model.loaders.opening import open_target
from validate_model.loaders.targets import HubRepo, Target
from validate_model.pipeline.early_tokenizers import EarlyTokenizer
from validate_model.pipeline.scans import Scans
from validate_model.pipeline.stage import DECLARATIONS, Note, StageFunction, skip, stage
from validate_model.runtimes.chips import chip_of
from validate_model.runtimes.client import Client, Downloader, Reference, Transformers, Worker
from validate_model.runtimes.metal import metal_of, tracing_environment
from validate_model.runtimes.pool import borrow_worker
from validate_model.runtimes.process import DOWNLOADER, OURS, REFERENCE, Environment, Process
from validate_model.runtimes.registry import Runtime, Selection
from validate_model.schema.errors import CannotCheck, UnrunCode, install_advice
from validate_model.schema.evidence import Evidence
from validate_model.schema.options import Access, Depth, Options, Progress
from validate_model.schema.progress import stage_in_words, with_model_name
from validate_model.schema.request import Offline, Request
from validate_model.schema.results import Stage
from validate_model.schema.workload import Workload
from validate_model.worker.protocol import FileRequest
from validate_model.worker.protocol.routing import Metal

_DEPTHS = get_args(Depth)
C = TypeVar("C", bound=Client)


@dataclass(frozen=True)
class Session:
    """The state that the stages share during one check: workers, progress and temporary folders."""

    story: Callable[[Evidence], Iterable[StageFunction]]
    access: Access
    progress: Progress
    cleanup: ExitStack
    scans: Scans
    # If true, Hub repos are read only from the local cache.
    offline: bool = False
    # Tokenizers that a second worker loads, keyed by the folder of the job.
    early_tokenizers: dict[str, EarlyTokenizer] = field(default_factory=dict)

    _processes: dict[Environment, Process] = field(default_factory=dict)

    @contextmanager
    def nested(self) -> Iterator["Session"]:
        """Make a child session, whose new workers and temporary folders end with the block."""
        with ExitStack() as cleanup:
            yield replace(self, cleanup=cleanup, _processes=dict(self._processes))

    def about(self, model: str) -> "Session":
        """Return this session, with progress messages that name another model."""
        return replace(self, progress=with_model_name(self.progress, model))

    def process(self, environment: Environment) -> Process:
        """The worker process for an environment, which is borrowed on first use."""
        if environment not in self._processes:
            self._processes[environment] = self.cleanup.enter_context(borrow_worker(environment))
        return self._processes[environment]

    def running_workers(self) -> list[Process]:
        """The session's workers that have imported their runtime, and are alive."""
        return [process for process in self._processes.values() if process.is_ready]

    @property
    def transformers(self) -> Transformers:
        """A client for transformers in our own environment. It reuses a running worker, if any."""
        running = (
            e
            for e in self._processes
            if e.kind == "ours" and e not in (REFERENCE, DOWNLOADER) and not e.as_metal
        )
        return Transformers(self.process(next(running, OURS)), self.progress, self.access.timeout)

    def workers(self, evidence: Evidence) -> Workers:
        """The clients for the runtime that the evidence is about, and for transformers."""
        process = self.process(evidence[Runtime].environment)
        return Workers(self._client(Worker, process, evidence[Target]), self.transformers)

    def tracing_worker(self, evidence: Evidence) -> tuple[Worker, Metal]:
        """Return a worker that traces the runtime's Metal code paths, and the Metal it targets."""
        environment = evidence[Runtime].environment
        environment_info = self.process(environment).environment_info()
        process = self.process(tracing_environment(environment, environment_info))
        metal = metal_of(environment_info, chip_of(evidence[Options].mac))
        return self._client(Worker, process, evidence[Target]), metal

    def reference(self, target: Target) -> Reference:
        """The client that runs a model in transformers, on torch."""
        if find_spec("torch") is None:
            raise CannotCheck(
                f"--reference needs torch: {install_advice('reference')}", "extra-missing"
            )
        return self._client(Reference, self.process(REFERENCE), target)

    def _client(self, kind: type[C], process: Process, target: Target) -> C:
        if self.access.trust_remote_code and target.snapshot.names_code:
            # A repo's code may patch the runtime permanently, so the worker is not reused.
            self.cleanup.callback(process.retire)
        own = self.about(target.snapshot.name)
        fetch = partial(own._companion, with_weights=target.depth == "weights")
        return kind(process, own.progress, self.access.timeout, fetch)

    def _companion(self, wanted: FileRequest, *, with_weights: bool) -> Path:
        """Fetch the files of another Hub repo that a worker asks for."""
        from validate_model.loaders.companions import fetch_companion

        return fetch_companion(
            wanted, self._download, offline=self.offline, with_weights=with_weights
        )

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
        request = Request(options, (Offline(),) if self.offline else ())
        try:
            return open_target(name, request, self.about(name).progress)
        except CannotCheck as obstacle:
            raise CannotCheck(f"{role}: {obstacle}") from None

    def examine(self, target: Target, request: Request) -> Evidence:
        """Take a target through every stage, and return the evidence."""
        evidence = first_evidence(target, request)
        run = self.about(target.snapshot.name)._run
        by_scope = itertools.groupby(self.story(evidence), lambda f: DECLARATIONS[f].scope)
        for scope, group in by_scope:
            functions = list(group)
            if scope == "target":
                evidence = run(functions, evidence.about(None))
                continue
            runtimes = evidence[Selection].runtimes
            if scope == "runtime":  # predictions build on the real runs, so those come first
                runtimes = tuple(sorted(runtimes, key=lambda runtime: not runtime.is_executed))
            for runtime in runtimes:
                evidence = run(functions, evidence.about(runtime.label).plus(runtime))
        return evidence.about(None)

    def examine_related(
        self, model: Target, runtimes: Sequence[Runtime], request: Request | None = None
    ) -> Evidence:
        """Examine a base, source or draft model, on runtimes that are already prepared."""
        request = (request or Request()).plus(Selection(tuple(runtimes)))
        return self.examine(replace(model, is_adapter=False), request)

    def execute(self, evidence: Evidence) -> Evidence:
        """Run only the stages of the one runtime that the evidence is about."""
        story = self.story(evidence)
        return self._run([f for f in story if DECLARATIONS[f].scope == "runtime"], evidence)

    def keeping_to(self, names: Collection[str]) -> "Session":
        """Return this session, with only the stages of these names."""

        def story(evidence: Evidence) -> list[StageFunction]:
            return [f for f in self.story(evidence) if DECLARATIONS[f].name in names]

        return replace(self, story=story)

    def leaving_out(self, names: Collection[str]) -> "Session":
        """Return this session, without the stages of these names."""

        def story(evidence: Evidence) -> list[StageFunction]:
            return [f for f in self.story(evidence) if DECLARATIONS[f].name not in names]

        return replace(self, story=story)

    def _run(self, functions: list[StageFunction], evidence: Evidence) -> Evidence:
        skipped = []
        for function in functions:
            declared = DECLARATIONS[function]
            if not declared.applies(evidence):
                continue
            if _is_deep_enough(declared, evidence) and declared.needs(evidence):
                evidence = evidence.plus(*self._facts(function, evidence))
            elif declared.reported:
                skipped.append(declared)
        return evidence.plus(*(_why_skipped(declared, evidence) for declared in skipped))

    def _facts(self, function: StageFunction, evidence: Evidence) -> Iterator[object]:
        declared, note = DECLARATIONS[function], None
        owner = evidence.runtime if declared.scope == "runtime" else None
        if declared.reported:
            self.progress(f"checking {stage_in_words(declared.name)}")
        try:
            for fact in function(self, evidence):
                if isinstance(fact, Note):
                    note = fact.text
                else:
                    yield fact
        except CannotCheck as obstacle:
            if isinstance(obstacle, UnrunCode):
                yield obstacle
            yield skip(declared.name, obstacle, owner)
        else:
            if declared.reported:
                yield Stage(name=declared.name, status="ran", reason=note, runtime=owner)


def first_evidence(target: Target, request: Request) -> Evidence:
    """Build the initial evidence. A ``Workload`` in the request overrides the options' workload."""
    return Evidence().plus(request.options, Workload.of(request.options), target, *request.facts)


def _is_deep_enough(declared: stage, evidence: Evidence) -> bool:
    return _DEPTHS.index(declared.depth) <= _DEPTHS.index(evidence[Target].depth)


def _why_skipped(declared: stage, evidence: Evidence) -> Stage:
    """Make the report entry for a skipped stage.

    The reason is a depth that is too shallow, an earlier obstacle, or an error in the model.
    """
    name, owner = declared.name, evidence.runtime if declared.scope == "runtime" else None
    if not _is_deep_enough(declared, evidence):
        return skip(name, evidence[Target].way_to(declared.depth), owner, missed=False)
    if (runtime := evidence.get(Runtime)) and runtime.obstacle:
        return skip(name, runtime.obstacle, owner)
    for earlier in evidence.all(Stage):
        if earlier.missed and earlier.runtime and not earlier.blocked:
            return earlier.model_copy(update={"name": name, "runtime": owner})
    return skip(name, declared.when_blocked, owner, blocked=True)
