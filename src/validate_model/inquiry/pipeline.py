"""The stages of a validation, in order."""

from pathlib import Path

from validate_model.inquiry.case import Case
from validate_model.inquiry.executed import execute, skip_rest
from validate_model.inquiry.vision import has_tower
from validate_model.rules import catalog
from validate_model.rules import config as config_rules
from validate_model.rules import files as file_rules
from validate_model.rules.phrasing import listed
from validate_model.rules.vision import static_findings
from validate_model.runtimes.registry import select
from validate_model.schema.config_reading import read_config
from validate_model.schema.json_text import read_object
from validate_model.schema.results import Finding
from validate_model.schema.snapshot import ADAPTER_CONFIG, CONFIG, GENERATION_CONFIG


def examine_model(case: Case) -> None:
    with case.stage("config", note=case.snapshot.caveat):
        _check_config(case)
    weight_files = _check_files(case)
    config = case.reading.config
    too_large = any(problem.kind == "limit" for problem in case.reading.problems)
    # Predictions build on the executed runs, so those come first.
    for runtime in sorted(case.runtimes, key=lambda runtime: runtime.profile.basis):
        files = weight_files.get(runtime.name, file_rules.WeightFiles())
        if config is None or too_large or runtime.obstacle:
            case.add([files.lost] if files.lost else [])
            if files.tensors and not files.lost and has_tower(config):
                case.add(static_findings(case.snapshot, files.tensors), runtime.name)
            skip_rest(case, runtime.label, runtime.obstacle)
        elif runtime.profile.prediction:
            from validate_model.inquiry.predicted import predict

            predict(case, runtime, runtime.profile.prediction, files, config)
        else:
            execute(case, runtime, files, config)
    _settle_suspects(case)


def _check_config(case: Case) -> None:
    contents = case.snapshot.contents
    if CONFIG in contents:
        case.reading = read_config(contents[CONFIG])
    else:
        case.add([_no_config(case)])
    case.runtimes = select(case.options.runtimes, has_vision=has_tower(case.reading.config))
    chosen, problems = [runtime.profile for runtime in case.runtimes], case.reading.problems
    case.add(config_rules.text_findings(CONFIG, problems, chosen))
    case.add(config_rules.value_finding(problem) for problem in problems if problem.kind == "limit")
    case.suspects = {p: False for p in problems if p.kind in config_rules.SUSPECT_KINDS}
    if GENERATION_CONFIG in contents and case.depth != "config":
        data = contents[GENERATION_CONFIG]
        case.add(config_rules.generation_config_findings(data, read_object(data).problems, chosen))


def _no_config(case: Case) -> Finding:
    if reason := case.snapshot.unreadable.get(CONFIG):
        return file_rules.unreadable_finding(CONFIG, reason)
    if stored := {"adapters.safetensors", "adapter_model.safetensors"} & case.snapshot.sizes.keys():
        return catalog.CONFIG_MISSING(
            f"the folder holds an adapter's `{min(stored)}`, but no `{ADAPTER_CONFIG}`",
            f"Add the `{ADAPTER_CONFIG}` that training wrote beside it.",
            file=ADAPTER_CONFIG,
            subject=ADAPTER_CONFIG,
        )
    deeper = [name for name in case.snapshot.sizes if name.endswith(f"/{CONFIG}")]
    hint = f"; there is {listed(deeper)}" if deeper else ""
    if any(name.endswith(".gguf") for name in case.snapshot.sizes):
        hint += "; it holds GGUF files, which are for llama.cpp"
    return catalog.CONFIG_MISSING(f"the repo has no `{CONFIG}`{hint}", file=CONFIG, subject=CONFIG)


def _check_files(case: Case) -> dict[str, file_rules.WeightFiles]:
    if case.depth == "config":
        case.skip("files", "needs --depth headers", missed=False)
        return {}
    found = {}
    with case.stage("files"):
        index = file_rules.weight_map(case.snapshot)
        found = {r.name: file_rules.examine(r.profile, case.snapshot, index) for r in case.runtimes}
        if case.reading.config is None:
            found = {name: files for name, files in found.items() if files.names}
        for files in found.values():
            case.add(files.findings)
            if case.reading.config and files.tensors:
                case.add(config_rules.declared_dtype(case.reading.config, files.tensors))
        if isinstance(case.location, Path) and not case.options.pre_publish:
            for runtime in case.runtimes:
                if runtime.name in found and found[runtime.name].names:
                    case.add(file_rules.glob_findings(runtime.profile, case.location, index))
        opened = {name for files in found.values() for name in files.names}
        case.add(file_rules.unopened_defects(case.snapshot, opened))
    return found


def _settle_suspects(case: Case) -> None:
    """A value that looks wrong is a crash unless a runtime was seen to cope with it."""
    coped = any(run.attempt and run.attempt.clean for run in case.all_runs)
    for problem, confirmed in case.suspects.items():
        case.add([config_rules.value_finding(problem, tolerated=coped and not confirmed)])
