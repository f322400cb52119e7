"""Read the config, and in the end settle which of its odd values matter."""

from collections.abc import Generator, Iterator
from dataclasses import replace

from validate_model.analysis.adapter_layouts import is_for_vlm
from validate_model.analysis.causes import Load
from validate_model.analysis.facts import JsonFlaw, NoConfig, Pass
from validate_model.analysis.predicted_facts import Borrowed
from validate_model.analysis.suspect_values import BadValue, open_suspects
from validate_model.analysis.tasks import GgufOnly, OtherTask, Purpose, purpose
from validate_model.analysis.weight_files import Unreadable
from validate_model.loaders.targets import Target
from validate_model.pipeline.preparing import prepared
from validate_model.pipeline.session import Note, Session
from validate_model.runtimes.registry import (
    Kind,
    Runtime,
    Selection,
    installed_version,
    select,
    selection_of,
)
from validate_model.schema.config_reading import ParsedConfig, read_config
from validate_model.schema.evidence import About, Evidence
from validate_model.schema.json_text import read_object
from validate_model.schema.options import Options
from validate_model.schema.snapshot import (
    ADAPTER_CONFIG,
    CONFIG,
    GENERATION_CONFIG,
    Snapshot,
    gguf_files,
)


def read(session: Session, evidence: Evidence) -> Iterator[object]:
    target = evidence[Target]
    snapshot = target.snapshot
    if snapshot.caveat:
        yield Note(snapshot.caveat)
    if target.is_adapter:
        kind: Kind = "vision" if is_for_vlm(snapshot.json(ADAPTER_CONFIG)) else "text"
        runtimes = yield from _choose(session, evidence, Purpose(kind, True))
        yield from flaws_in(snapshot, ADAPTER_CONFIG, runtimes)
        return
    config = (
        read_config(snapshot.contents[CONFIG])
        if CONFIG in snapshot.contents
        else ParsedConfig(None, None, ())
    )
    yield (meant := purpose(snapshot, config))
    runtimes = yield from _choose(session, evidence, meant)
    yield from flaws_in(snapshot, CONFIG, runtimes)
    if gguf := gguf_files(snapshot.sizes):
        yield from (
            About(r.label, fact)
            for r in runtimes
            if not r.profile.gguf
            for fact in (r, GgufOnly(tuple(gguf)))
        )
    elif CONFIG not in snapshot.contents and CONFIG not in snapshot.unreadable:
        yield NoConfig()
    yield config
    if GENERATION_CONFIG in snapshot.contents and target.depth != "config":
        # mlx-lm 0.32.2 passes over this file when its text is not JSON, and so loses the stop ids.
        data = snapshot.contents[GENERATION_CONFIG]
        decodes = data.decode(errors="replace").encode() == data
        runtimes = tuple(runtime for runtime in runtimes if runtime.habits.reads_generation_config)
        for problem in read_object(data).problems if runtimes else ():
            yield JsonFlaw(
                GENERATION_CONFIG, problem, runtimes, decodes and problem.holds != "other-json"
            )


def _choose(
    session: Session, evidence: Evidence, meant: Purpose
) -> Generator[object, None, tuple[Runtime, ...]]:
    if (selection := evidence.get(Selection)) is not None:
        return selection.runtimes
    is_gguf = gguf_files(evidence[Target].snapshot.sizes)

    def made_ready(runtime: Runtime) -> Runtime:
        if is_gguf and runtime.profile.gguf:
            reason = f"{runtime.name} opens GGUF {runtime.profile.gguf}, which is not checked here"
            return replace(runtime, obstacle=reason)
        if not meant.suits(runtime):
            version = runtime.version or installed_version(runtime.name)
            return replace(runtime, version=version, other_task=True)
        return prepared(session, runtime)

    yield (
        selection := selection_of(map(made_ready, select(evidence[Options].runtimes, meant.kind)))
    )
    for runtime in (runtime for runtime in selection.runtimes if runtime.other_task):
        yield from (About(runtime.label, fact) for fact in (runtime, OtherTask(meant.kind)))
    return selection.runtimes


def flaws_in(snapshot: Snapshot, name: str, readers: tuple[Runtime, ...]) -> Iterator[object]:
    if name in snapshot.unreadable:
        yield Unreadable(name, snapshot.unreadable[name])
    elif name in snapshot.contents:
        yield from (
            JsonFlaw(name, p, readers) for p in read_object(snapshot.contents[name]).problems
        )


def runs_in(evidence: Evidence) -> list[Evidence]:
    """The evidence of each runtime, and of each run that a prediction rests on."""
    own = [evidence.about(runtime.label) for runtime in evidence[Selection].runtimes]
    return own + [borrowed.run for borrowed in evidence.of_any_runtime(Borrowed)]


def settle_suspects(session: Session, evidence: Evidence) -> Iterator[BadValue]:
    """A value that looks wrong is a crash unless a runtime was seen to cope with it."""
    runs = runs_in(evidence)
    coped = any(load.attempt.clean for run in runs if (load := run.get(Load)))
    layers = (computed.first_non_finite for run in runs for computed in run.all(Pass))
    layer = next(filter(None, layers), None)
    for problem, confirmed in open_suspects(runs, evidence[ParsedConfig]).items():
        if layer and problem.kind == "value":
            yield BadValue(problem, non_finite_layer=layer)
            layer = None
        else:
            yield BadValue(problem, tolerated=coped and not confirmed)
