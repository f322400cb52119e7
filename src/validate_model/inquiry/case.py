"""The record of one target's validation, filled in as the stages run."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from validate_model.loaders.targets import HubRepo
from validate_model.loaders.worker import Progress, Worker
from validate_model.rules.files import WeightFiles
from validate_model.runtimes.registry import Runtime
from validate_model.schema import limits
from validate_model.schema.config_reading import Reading
from validate_model.schema.errors import CannotCheck
from validate_model.schema.evidence import Attempt, ChatFacts, ForwardFacts, Job, TokenizerFacts
from validate_model.schema.json_text import read_object
from validate_model.schema.options import Depth, Options
from validate_model.schema.problems import KeyPath, Problem
from validate_model.schema.results import Finding, Stage, encodable
from validate_model.schema.snapshot import Snapshot


@dataclass
class Case:
    options: Options
    worker: Worker
    progress: Progress
    cleanup: ExitStack
    location: Path | HubRepo
    snapshot: Snapshot
    depth: Depth = "config"
    reading: Reading = field(default_factory=lambda: Reading(None, None, ()))
    runtimes: list[Runtime] = field(default_factory=list)
    runs: dict[str, "Run"] = field(default_factory=dict)
    # Executed runs that nobody asked for, made to give a prediction its evidence.
    witnesses: list["Case"] = field(default_factory=list)
    # Config problems, and whether a runtime was seen to fail on each.
    suspects: dict[Problem, bool] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    stages: list[Stage] = field(default_factory=list)
    measurements: dict[str, Any] = field(default_factory=dict)
    repairs: list[tuple[str, dict[KeyPath, Any]]] = field(default_factory=list)

    @property
    def all_runs(self) -> list["Run"]:
        return [run for case in (self, *self.witnesses) for run in case.runs.values()]

    @property
    def model_name(self) -> str:
        """What the model is called, however the target was spelt."""
        if isinstance(self.location, HubRepo):
            return self.location.id
        # In the Hub cache, the folder is models--org--name/snapshots/commit.
        folder = self.location.parents[1] if self.snapshot.revision else self.location
        return self.options.published_as or folder.name.rpartition("--")[2]

    def add(self, findings: Iterable[Finding], runtime: str | None = None) -> None:
        for finding in findings:
            self.findings.append(
                finding.model_copy(update={"runtime": runtime}) if runtime else finding
            )

    def json(self, name: str) -> dict[str, Any]:
        """A small file's object; empty where it is absent or broken."""
        return read_object(self.snapshot.contents.get(name, b"")).value or {}

    def skip(
        self,
        name: str,
        reason: str,
        runtime: str | None = None,
        *,
        missed: bool = True,
        blocked: bool = False,
    ) -> None:
        stage = Stage(
            name=name,
            status="skipped",
            reason=encodable(reason),
            runtime=runtime,
            missed=missed,
            blocked=missed and blocked,
        )
        self.stages.append(stage)

    @contextmanager
    def stage(
        self, name: str, runtime: str | None = None, note: str | None = None
    ) -> Iterator[None]:
        """Records the stage as run, or as missed when something keeps it from finishing."""
        self.progress(name)
        try:
            yield
        except CannotCheck as obstacle:
            self.skip(name, str(obstacle), runtime)
        else:
            self.stages.append(Stage(name=name, status="ran", reason=note, runtime=runtime))

    def ask(self, name: str, *arguments: Any, seconds: float = limits.TRIAL_SECONDS) -> Any:
        return self.worker.call(name, *arguments, seconds=self.options.timeout or seconds)

    def attempt(self, job: Job) -> Attempt:
        seconds = limits.TRIAL_SECONDS + len(job.tensors or ()) / 1000
        attempt: Attempt = self.ask("dry_run.attempt", job, seconds=seconds)
        return attempt


@dataclass
class Run:
    """What one executed runtime made of the target.

    ``job`` has every cause mended, so that later stages see past it; ``stated`` has none.
    """

    runtime: Runtime
    files: WeightFiles
    stated: Job
    job: Job
    attempt: Attempt | None = None
    loads: bool = False
    # A refused value was taken out to get further, so `job` no longer means what the repo does.
    altered: bool = False
    # Findings about tensors that do not fit the config, each with the kinds of mismatch behind it.
    misfits: list[tuple[Finding, set[str]]] = field(default_factory=list)
    discarded: list[str] = field(default_factory=list)
    tokenizer: TokenizerFacts | None = None
    chat: ChatFacts | None = None
    forward: ForwardFacts | None = None

    @property
    def name(self) -> str:
        return self.runtime.name
