"""Stages that parse the config, and at the end decide which of its suspect values matter."""

from collections.abc import Generator, Iterator
from dataclasses import replace

from validate_model.analysis.diagnosis.causes import LoadResult
from validate_model.analysis.diagnosis.suspect_values import BadValue, open_suspects
from validate_model.analysis.prediction.predicted_files import ReusedRun
from validate_model.analysis.repo.adapter_layouts import is_for_vlm
from validate_model.analysis.repo.json_files import JsonFlaw, NoConfig, flaws_in
from validate_model.analysis.repo.stored_weights import ForwardPass
from validate_model.analysis.repo.tasks import (
    GgufOnly,
    OtherTask,
    TargetTask,
    purpose,
    why_unchecked,
)
from validate_model.analysis.repo.weight_files import Unreadable
from validate_model.loaders.targets import Target
from validate_model.pipeline import needs
from validate_model.pipeline.preparing import prepare_runtime
from validate_model.pipeline.session import Session
from validate_model.pipeline.stage import Note, stage
from validate_model.runtimes.registry import (
    Runtime,
    Selection,
    installed_version,
    select,
    selection_of,
)
from validate_model.runtimes.tasks import text_generation
from validate_model.schema.config_reading import ParsedConfig, read_config
from validate_model.schema.errors import CannotCheck
from validate_model.schema.evidence import About, Evidence
from validate_model.schema.json_text import read_object
from validate_model.schema.options import Options
from validate_model.schema.snapshot import (
    ADAPTER_CONFIG,
    CONFIG,
    GENERATION_CONFIG,
    gguf_files,
)
from validate_model.schema.workload import Workload


@stage(
    "config",
    scope="target",
    yields=(
        TargetTask,
        Selection,
        Runtime,
        OtherTask,
        Unreadable,
        JsonFlaw,
        GgufOnly,
        NoConfig,
        ParsedConfig,
    ),
)
def read(session: Session, evidence: Evidence) -> Iterator[object]:
    """Parse the config, recognise the task, and choose and prepare the runtimes."""
    target = evidence[Target]
    snapshot = target.snapshot
    if snapshot.caveat:
        yield Note(snapshot.caveat)
    if target.is_adapter:
        for_images = is_for_vlm(snapshot.json(ADAPTER_CONFIG))
        runtimes = yield from _choose(session, evidence, TargetTask(text_generation(), for_images))
        yield from flaws_in(snapshot, ADAPTER_CONFIG, runtimes)
        return
    config = (
        read_config(snapshot.contents[CONFIG])
        if CONFIG in snapshot.contents
        else ParsedConfig(None, None, ())
    )
    yield (meant := purpose(target, config, evidence[Options].runtimes))
    runtimes = yield from _choose(session, evidence.plus(config), meant)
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
        # mlx-lm 0.32.2 silently ignores this file if it is invalid JSON, and so loses the stop ids.
        data = snapshot.contents[GENERATION_CONFIG]
        decodes = data.decode(errors="replace").encode() == data
        runtimes = tuple(
            runtime for runtime in runtimes if runtime.loader_behaviour.reads_generation_config
        )
        if runtimes:
            for problem in read_object(data).problems:
                yield JsonFlaw(
                    GENERATION_CONFIG, problem, runtimes, decodes and problem.holds != "other-json"
                )


def _choose(
    session: Session, evidence: Evidence, meant: TargetTask
) -> Generator[object, None, tuple[Runtime, ...]]:
    """Select and prepare the runtimes for the target's task, unless they are already selected."""
    if (selection := evidence.get(Selection)) is not None:
        return selection.runtimes
    is_gguf = gguf_files(evidence[Target].snapshot.sizes)

    def made_ready(runtime: Runtime) -> Runtime:
        if is_gguf and runtime.profile.gguf:
            reason = f"{runtime.name} opens GGUF {runtime.profile.gguf}, which is not checked here"
            return replace(runtime, obstacle=CannotCheck(reason))
        version = runtime.version or installed_version(runtime.name)
        if not meant.suits(runtime):
            return replace(runtime, version=version, other_task=True)
        if not runtime.task.is_checked:
            reason = why_unchecked(runtime.task, evidence[ParsedConfig])
            return replace(runtime, version=version, obstacle=CannotCheck(reason))
        return prepare_runtime(session, runtime, evidence[Options].python, evidence[Options].mlx)

    # Distributed inference is tested on mlx-lm, which runs only a vision model's language model.
    with_images = meant.has_images and not evidence[Workload].machines
    named = select(evidence[Options].runtimes, meant.task, with_images=with_images)
    yield (selection := selection_of(map(made_ready, named)))
    for runtime in (runtime for runtime in selection.runtimes if runtime.other_task):
        yield from (About(runtime.label, fact) for fact in (runtime, OtherTask(meant.task)))
    return selection.runtimes


def runs_in(evidence: Evidence) -> list[Evidence]:
    """List the evidence of each runtime, and of each run that a prediction rests on."""
    own = [evidence.about(runtime.label) for runtime in evidence[Selection].runtimes]
    return own + [borrowed.run for borrowed in evidence.of_any_runtime(ReusedRun)]


@stage("config", scope="target", applies=needs.has_checked_task, reported=False, yields=(BadValue,))
def settle_suspects(session: Session, evidence: Evidence) -> Iterator[BadValue]:
    """Yield the config's suspect values, each with whether a runtime tolerated it."""
    runs = runs_in(evidence)
    coped = any(load.attempt.clean for run in runs if (load := run.get(LoadResult)))
    layers = (computed.first_non_finite for run in runs for computed in run.all(ForwardPass))
    layer = next(filter(None, layers), None)
    for problem, confirmed in open_suspects(runs, evidence[ParsedConfig]).items():
        if layer and problem.kind == "value":
            yield BadValue(problem, non_finite_layer=layer)
            layer = None
        else:
            yield BadValue(problem, tolerated=coped and not confirmed)
