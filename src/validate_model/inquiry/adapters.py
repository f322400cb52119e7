"""Check an adapter on its base model."""

import json
from dataclasses import replace
from pathlib import Path

from validate_model.inquiry import weights
from validate_model.inquiry.case import Case, Run
from validate_model.inquiry.opening import open_related
from validate_model.inquiry.pipeline import examine_model
from validate_model.loaders.staging import staged
from validate_model.rules import adapters, catalog, numerics, values
from validate_model.rules.config import text_findings
from validate_model.rules.files import defects
from validate_model.runtimes.registry import profiles, select
from validate_model.schema.errors import CannotCheck
from validate_model.schema.evidence import AdapterFacts
from validate_model.schema.json_text import read_object
from validate_model.schema.snapshot import ADAPTER_CONFIG, CONFIG, holds_adapter

_LOADERS = ("mlx-lm", "mlx-vlm")


def is_adapter(case: Case) -> bool:
    return holds_adapter(case.snapshot.sizes)


def examine_adapter(case: Case) -> None:
    case.runtimes = select(
        case.options.runtimes, has_vision=adapters.is_for_vlm(case.json(ADAPTER_CONFIG))
    )
    loaders = tuple(r.name for r in case.runtimes if r.name in _LOADERS and not r.obstacle)
    for runtime in case.runtimes:
        if runtime.name not in loaders:
            reason = runtime.obstacle or "adapters are checked for mlx-lm and mlx-vlm only"
            case.skip("adapter", reason, runtime.name)
    loaders = loaders or _LOADERS[:1]
    with case.stage("config"):
        usable = _check_settings(case, case)
    if not usable or case.depth == "config":
        case.skip(
            "adapter",
            "needs --depth headers" if usable else "the config cannot be used",
            missed=not usable,
            blocked=True,
        )
        return
    with case.stage("adapter"):
        name = _base_name(case)
        if adapters.is_peft(case.json(ADAPTER_CONFIG), list(case.snapshot.sizes)):
            case.add(map(adapters.peft_layout, loaders))
        base = open_related(case, name, "the base model", depth=case.options.depth)
        base.options = replace(base.options, runtimes=loaders)
        depth, base.depth = base.depth, "headers"
        examine_model(base)
        base.depth = case.depth = depth if case.snapshot.folder or case.options.depth else "headers"
        case.add(
            f.model_copy(update={"message": f"in the base model: {f.message}", "file": None})
            for f in base.findings
        )
        case.stages += [s for s in base.stages if s.status == "ran" or s.missed]
        case.measurements = base.measurements
        for name in loaders:
            check_on(case, case, base, name)


def check_on(case: Case, adapter: Case, base: Case, runtime: str) -> Path | None:
    """Findings go to ``case``. Returns the adapter's folder, if it fits and its weights are on
    disk.
    """
    run, settings = base.runs.get(runtime), adapter.json(ADAPTER_CONFIG)
    peft = adapters.is_peft(settings, list(adapter.snapshot.sizes))
    file = adapters.PEFT_WEIGHTS if peft else adapters.MLX_WEIGHTS
    before = len(case.findings)
    if peft:
        case.add([adapters.peft_layout(runtime)])
    if file not in adapter.snapshot.sizes:
        case.add([catalog.WEIGHTS_MISSING(f"the adapter has no `{file}`", "Add it.", subject=file)])
        return None
    case.add(defects(file, adapter.snapshot, profiles()[runtime]))
    if any(f.severity == "error" and f.file == file for f in case.findings[before:]):
        return None
    if run is None or run.attempt is None or not run.attempt.clean or run.job.tensors is None:
        raise CannotCheck(f"the base model {base.snapshot.name} does not load in {runtime}")
    tensors = adapter.snapshot.headers[file].tensors
    stage = (
        None
        if peft
        else case.cleanup.enter_context(
            staged({ADAPTER_CONFIG: json.dumps(settings).encode(), file: b""})
        )
    )
    facts: AdapterFacts = case.ask("adapters.examine", run.job, stage and str(stage), tensors)
    judge = adapters.peft_findings if peft else adapters.mlx_findings
    case.add(judge(settings, tensors, facts, base.snapshot.name), None if peft else runtime)
    if (
        stage is None
        or base.depth != "weights"
        or any(f.severity == "error" for f in case.findings[before:])
    ):
        return None
    (stage / file).unlink()
    (stage / file).symlink_to(weights.ensure_on_disk(adapter, [file]) / file)
    if adapter is case:
        _run_adapted(case, base, run, stage)
    return stage


def examine_attached(case: Case, name: str, base: Case) -> Path | None:
    adapter = open_related(case, name, "the adapter", depth="headers")
    if ADAPTER_CONFIG not in adapter.snapshot.sizes:
        raise CannotCheck(f"{name} has no `{ADAPTER_CONFIG}`, so it is no adapter")
    runtime = next(iter(base.runs), _LOADERS[0])
    return check_on(case, adapter, base, runtime) if _check_settings(case, adapter) else None


def _check_settings(case: Case, adapter: Case) -> bool:
    if reason := adapter.snapshot.unreadable.get(ADAPTER_CONFIG):
        case.add([catalog.FILE_UNREADABLE(f"`{ADAPTER_CONFIG}` {reason}", file=ADAPTER_CONFIG)])
        return False
    document = read_object(adapter.snapshot.contents.get(ADAPTER_CONFIG, b""))
    case.add(text_findings(ADAPTER_CONFIG, document.problems, [profiles()[_LOADERS[0]]]))
    return document.value is not None


def _base_name(case: Case) -> str:
    settings = case.json(ADAPTER_CONFIG)
    name = case.options.base or settings.get("model") or settings.get("base_model_name_or_path")
    if not isinstance(name, str):
        raise CannotCheck(f"`{ADAPTER_CONFIG}` names no base model; give one with --base")
    if case.options.base or case.options.published_as or not isinstance(case.location, Path):
        return name
    # Training records a path relative to where it ran, which is most often beside the adapter.
    places = (Path(name), case.location / name, case.location.parent / name)
    return str(next((path for path in places if (path / CONFIG).exists()), name))


def _run_adapted(case: Case, base: Case, run: Run, folder: Path) -> None:
    file = adapters.MLX_WEIGHTS
    damage = []
    with case.stage("scan"):
        faults = weights.start_scan(case, folder, [file])()
        tensors = case.snapshot.headers[file].tensors
        damage = [
            *values.non_finite_findings(faults, None),
            *adapters.untrained_findings(faults, tensors),
        ]
        case.add(damage)
    if run.loads and not damage:
        with case.stage("forward", run.name):
            weights.run_forward(base, run, replace(run.stated, adapter=str(folder)))
            case.measurements = base.measurements
            if run.forward is None or run.attempt is None:
                raise CannotCheck("the base model fails in the forward pass; check it by itself")
            case.add(numerics.pass_findings(run.forward, run.attempt.parameters), run.name)
