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
from validate_model.schema.snapshot import ADAPTER_CONFIG, CONFIG, matches

_RUNTIME = "mlx-lm"


def is_adapter(case: Case) -> bool:
    names = case.snapshot.sizes
    has_model = CONFIG in names and any(matches(name, "model*.safetensors") for name in names)
    return ADAPTER_CONFIG in names and not has_model


def examine_adapter(case: Case) -> None:
    case.runtimes = select(case.options.runtimes, has_vision=False)
    for runtime in case.runtimes:
        if runtime.name != _RUNTIME:
            case.skip("adapter", f"adapters are checked for {_RUNTIME} only", runtime.name)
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
            case.add([adapters.peft_layout(_RUNTIME)])
        base = open_related(case, name, "the base model", depth=case.options.depth)
        base.options = replace(base.options, runtimes=(_RUNTIME,))
        depth, base.depth = base.depth, "headers"
        examine_model(base)
        base.depth = case.depth = depth if case.snapshot.folder or case.options.depth else "headers"
        case.add(
            f.model_copy(update={"message": f"in the base model: {f.message}", "file": None})
            for f in base.findings
        )
        case.stages += [s for s in base.stages if s.status == "ran" or s.missed]
        case.measurements = base.measurements
        check_on(case, case, base)


def check_on(case: Case, adapter: Case, base: Case) -> Path | None:
    """Findings go to ``case``. Returns the adapter's folder, if it fits and its weights are on
    disk.
    """
    run, settings = base.runs.get(_RUNTIME), adapter.json(ADAPTER_CONFIG)
    peft = adapters.is_peft(settings, list(adapter.snapshot.sizes))
    file = adapters.PEFT_WEIGHTS if peft else adapters.MLX_WEIGHTS
    before = len(case.findings)
    if peft:
        case.add([adapters.peft_layout(_RUNTIME)])
    if file not in adapter.snapshot.sizes:
        case.add([catalog.WEIGHTS_MISSING(f"the adapter has no `{file}`", "Add it.", subject=file)])
        return None
    case.add(defects(file, adapter.snapshot, profiles()[_RUNTIME]))
    if any(f.severity == "error" and f.file == file for f in case.findings[before:]):
        return None
    if run is None or run.attempt is None or not run.attempt.clean or run.job.tensors is None:
        raise CannotCheck(f"the base model {base.snapshot.name} does not load in {_RUNTIME}")
    tensors = adapter.snapshot.headers[file].tensors
    stage = (
        None
        if peft
        else case.cleanup.enter_context(staged({ADAPTER_CONFIG: json.dumps(settings).encode()}))
    )
    facts: AdapterFacts = case.ask("adapters.examine", run.job, stage and str(stage), tensors)
    judge = adapters.peft_findings if peft else adapters.mlx_findings
    case.add(judge(settings, tensors, facts, base.snapshot.name), None if peft else _RUNTIME)
    if (
        stage is None
        or base.depth != "weights"
        or any(f.severity == "error" for f in case.findings[before:])
    ):
        return None
    (stage / file).symlink_to(weights.ensure_on_disk(adapter, [file]) / file)
    if adapter is case:
        _run_adapted(case, base, run, stage)
    return stage


def examine_attached(case: Case, name: str, base: Case) -> Path | None:
    adapter = open_related(case, name, "the adapter", depth="headers")
    if ADAPTER_CONFIG not in adapter.snapshot.sizes:
        raise CannotCheck(f"{name} has no `{ADAPTER_CONFIG}`, so it is no adapter")
    return check_on(case, adapter, base) if _check_settings(case, adapter) else None


def _check_settings(case: Case, adapter: Case) -> bool:
    if reason := adapter.snapshot.unreadable.get(ADAPTER_CONFIG):
        case.add([catalog.FILE_UNREADABLE(f"`{ADAPTER_CONFIG}` {reason}", file=ADAPTER_CONFIG)])
        return False
    document = read_object(adapter.snapshot.contents.get(ADAPTER_CONFIG, b""))
    case.add(text_findings(ADAPTER_CONFIG, document.problems, [profiles()[_RUNTIME]]))
    return document.value is not None


def _base_name(case: Case) -> str:
    settings = case.json(ADAPTER_CONFIG)
    name = case.options.base or settings.get("model") or settings.get("base_model_name_or_path")
    if not isinstance(name, str):
        raise CannotCheck(f"`{ADAPTER_CONFIG}` names no base model; give one with --base")
    if case.options.base or not isinstance(case.location, Path):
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
        with case.stage("forward", _RUNTIME):
            weights.run_forward(base, run, replace(run.stated, adapter=str(folder)))
            case.measurements = base.measurements
            if run.forward is None or run.attempt is None:
                raise CannotCheck("the base model fails in the forward pass; check it by itself")
            case.add(numerics.pass_findings(run.forward, run.attempt.parameters), _RUNTIME)
