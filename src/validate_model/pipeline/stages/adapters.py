"""Check an adapter on its base model."""

import json
from collections.abc import Generator, Iterator
from dataclasses import replace
from pathlib import Path

from validate_model.analysis.diagnosis.causes import LoadResult
from validate_model.analysis.diagnosis.loading import UnexplainedFailure
from validate_model.analysis.memory.fitting import FitTable
from validate_model.analysis.repo.adapter_layouts import (
    AdapterBase,
    AdapterLosses,
    AdapterTrial,
    AdapterWithConfig,
    NoAdapterWeights,
    PeftLayout,
    is_peft,
)
from validate_model.analysis.repo.json_files import JsonFlaw, flaws_in
from validate_model.analysis.repo.stored_weights import ForwardPass, OnDisk, Scan
from validate_model.analysis.repo.weight_files import Unreadable, WeightFile, describe_file, opens
from validate_model.loaders.targets import Target
from validate_model.loaders.temporary_folders import temporary_folder
from validate_model.pipeline import needs
from validate_model.pipeline.session import Session
from validate_model.pipeline.stage import Note, skip, stage
from validate_model.pipeline.stages import passage, weights
from validate_model.rules.judging import errors_in
from validate_model.runtimes.registry import Runtime, Selection
from validate_model.schema.errors import CannotCheck
from validate_model.schema.evidence import About, Evidence
from validate_model.schema.json_text import read_object
from validate_model.schema.options import Memory, Options, ReferenceCheck, Serving
from validate_model.schema.request import (
    AppliedAdapter,
    PlotsMemory,
    PublishedAs,
    Request,
)
from validate_model.schema.results import Measurements, Stage
from validate_model.schema.snapshot import ADAPTER_CONFIG, CONFIG, MLX_ADAPTER, PEFT_ADAPTER

ADAPTER_FACTS = (PeftLayout, NoAdapterWeights, Unreadable, WeightFile, AdapterTrial, JsonFlaw)


def _has_adapter_option(evidence: Evidence) -> bool:
    return bool(evidence[Options].adapter) and not evidence[Options].against


def _has_readable_settings(evidence: Evidence) -> bool:
    return (
        read_object(evidence[Target].snapshot.contents.get(ADAPTER_CONFIG, b"")).value is not None
    )


@stage(
    "adapter",
    scope="target",
    depth="headers",
    applies=needs.is_adapter,
    needs=_has_readable_settings,
    when_blocked="the config cannot be used",
    yields=(
        *ADAPTER_FACTS,
        AdapterLosses,
        AdapterWithConfig,
        Target,
        AdapterBase,
        FitTable,
        Scan,
        OnDisk,
        ForwardPass,
    ),
)
def on_its_base(session: Session, evidence: Evidence) -> Iterator[object]:
    """Check an adapter that is the target, on the base model that it names."""
    adapter, options = evidence[Target], evidence[Options]
    if CONFIG in adapter.snapshot.sizes:
        yield AdapterWithConfig(_stated_base(adapter) or "BASE")
    loaders = []
    for runtime in evidence[Selection].runtimes:
        if runtime.is_executed and runtime.task.generates and not runtime.obstacle:
            loaders.append(runtime)
            yield from _layout(adapter, runtime.label)
        else:
            reason = runtime.obstacle or "adapters are checked for mlx-lm and mlx-vlm only"
            yield skip("adapter", reason, runtime.label)
    if not loaders:
        return
    name = _base_name(adapter, evidence)
    try:
        base = session.open_related(name, "the base model", options.depth)
    except CannotCheck as obstacle:
        raise CannotCheck(f"{obstacle}; --base names another") from None
    name = str(adapter.location) if isinstance(adapter.location, Path) else adapter.snapshot.name
    facts = (AppliedAdapter(name), *evidence.all(PlotsMemory))
    inherited = Request(options.only(Serving, Memory, ReferenceCheck), facts)
    examined = session.examine_related(replace(base, depth="headers"), loaders, inherited)
    depth = base.depth if adapter.snapshot.folder or options.depth else "headers"
    yield replace(adapter, depth=depth)
    yield AdapterBase(examined)
    yield from (s for s in examined.of_any_runtime(Stage) if s.status == "ran" or s.missed)
    yield from (*examined.of_any_runtime(Measurements), *examined.of_any_runtime(FitTable))
    for runtime in loaders:
        run = examined.about(runtime.label)
        folder = yield from fit(session, adapter, run, on_weights=depth == "weights")
        if folder:
            for fact in _run(session, adapter, run, folder, options.passage):
                yield About(runtime.label, fact)


@stage(
    "adapter", scope="target", applies=_has_adapter_option, yields=(*ADAPTER_FACTS, AdapterLosses)
)
def on_the_target(session: Session, evidence: Evidence) -> Iterator[object]:
    """Check the adapter that ``--adapter`` names, on the target."""
    runs = [evidence.about(r.label) for r in evidence[Selection].runtimes if r.is_executed]
    if evidence[Target].is_adapter:
        raise CannotCheck("--adapter goes with a model, and this is an adapter itself")
    if not runs:
        raise CannotCheck("adapters are checked for mlx-lm and mlx-vlm only")
    options = evidence[Options]
    for run in runs:
        is_scored = bool(options.passage) and needs.forward_pass_is_finite(run)
        folder = yield from attach(session, str(options.adapter), run, on_weights=is_scored)
        if folder:
            facts = passage.loss_on(options.passage, session, run, str(folder))
            yield from (About(run.runtime, fact) for fact in facts if not isinstance(fact, Note))
            yield Stage(name="loss", status="ran", runtime=run.runtime)


def attach(
    session: Session, name: str, base: Evidence, *, on_weights: bool
) -> Generator[object, None, Path | None]:
    """Open the named adapter, and check it against a base model. Returns what ``fit`` returns."""
    adapter = session.open_related(name, "the adapter", "headers")
    if ADAPTER_CONFIG not in adapter.snapshot.sizes:
        raise CannotCheck(f"{name} has no `{ADAPTER_CONFIG}`, so it is no adapter")
    yield from flaws_in(adapter.snapshot, ADAPTER_CONFIG, (base[Runtime],))
    if read_object(adapter.snapshot.contents.get(ADAPTER_CONFIG, b"")).value is None:
        return None
    yield from _layout(adapter, base.runtime)
    return (yield from fit(session, adapter, base, on_weights=on_weights))


def _layout(adapter: Target, runtime: str | None) -> Iterator[About]:
    """Yield ``PeftLayout`` if the adapter is in PEFT's format."""
    if is_peft(adapter.snapshot.json(ADAPTER_CONFIG), adapter.snapshot.sizes):
        yield About(runtime, PeftLayout())


def fit(
    session: Session, adapter: Target, base: Evidence, *, on_weights: bool
) -> Generator[About, None, Path | None]:
    """Check that an adapter's tensors fit its base model.

    Returns a folder with the adapter's real weights if ``on_weights`` is set and the adapter fits.
    """
    snapshot, runtime, load = adapter.snapshot, base[Runtime], base.get(LoadResult)
    settings, base_name = snapshot.json(ADAPTER_CONFIG), base[Target].snapshot.name
    file = PEFT_ADAPTER if is_peft(settings, snapshot.sizes) else MLX_ADAPTER
    if file not in snapshot.sizes:
        yield About(runtime.label, NoAdapterWeights(file))
        return None
    yield About(runtime.label, describe_file(snapshot, file))
    if not opens(runtime.profile, snapshot, file):
        return None
    if load is None or not load.attempt.clean or _lacks_weights(base):
        raise CannotCheck(f"the base model {base_name} does not load in {runtime.name}")
    folder = None
    if file == MLX_ADAPTER:
        files = {ADAPTER_CONFIG: json.dumps(settings).encode(), file: b""}
        folder = session.cleanup.enter_context(temporary_folder(files))
    tensors = snapshot.headers[file].tensors
    facts = session.workers(base).worker.adapter(load.job, str(folder) if folder else None, tensors)
    trial = AdapterTrial(settings, file, tensors, facts, base_name, load.job.tensors or {})
    yield About(runtime.label, trial)
    if folder is None or not on_weights or errors_in(Evidence().plus(trial)):
        return None
    (folder / file).unlink()
    (folder / file).symlink_to(session.on_disk(adapter, [file]) / file)
    return folder


def _lacks_weights(base: Evidence) -> bool:
    """Whether the base model's weights are missing. A config-only target needs none."""
    return base[LoadResult].job.tensors is None and base[Target].depth != "config"


def _stated_base(adapter: Target) -> str | None:
    settings = adapter.snapshot.json(ADAPTER_CONFIG)
    name = settings.get("model") or settings.get("base_model_name_or_path")
    return name if isinstance(name, str) else None


def _base_name(adapter: Target, evidence: Evidence) -> str:
    options = evidence[Options]
    name, folder = options.base or _stated_base(adapter), adapter.location
    if name is None:
        raise CannotCheck(f"`{ADAPTER_CONFIG}` names no base model; give one with --base")
    if options.base or evidence.get(PublishedAs) or not isinstance(folder, Path):
        return name
    # Training records a path relative to where it ran, which is most often beside the adapter.
    places = (Path(name), folder / name, folder.parent / name)
    return str(next((path for path in places if (path / CONFIG).exists()), name))


def _run(
    session: Session, adapter: Target, base: Evidence, folder: Path, text: passage.Text
) -> Iterator[object]:
    """Scan the adapter's weights, run a forward pass, and measure the loss on ``text``."""
    headers = {MLX_ADAPTER: adapter.snapshot.headers[MLX_ADAPTER]}
    scan = Scan(session.scans.faults(folder, headers), headers, of_adapter=True)
    yield from (scan, Stage(name="scan", status="ran"))
    if not base[LoadResult].works or errors_in(Evidence().plus(scan)):
        return
    try:
        for fact in weights.forward(session, base, str(folder)):
            if isinstance(fact, UnexplainedFailure):
                raise CannotCheck("the base model fails in the forward pass; check it by itself")
            yield fact
        if text:
            losses = passage.loss_on(text, session, base, str(folder))
            # A note would only repeat the count of tokens, which the report gives in any case.
            yield from (fact for fact in losses if not isinstance(fact, Note))
    except CannotCheck as obstacle:
        yield skip("forward", obstacle, base.runtime)
    else:
        yield Stage(name="forward", status="ran", runtime=base.runtime)
