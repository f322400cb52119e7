"""The mapping and trace stages of an executed runtime."""

import json
from dataclasses import replace
from typing import Any

from validate_model.inquiry.case import Case, Run
from validate_model.inquiry.certainty import is_certain
from validate_model.inquiry.model_type import with_right_type
from validate_model.rules import catalog, mapping, quantization
from validate_model.rules.causes import cause_finding
from validate_model.rules.config import SUSPECT_KINDS
from validate_model.runtimes.registry import runtime_with
from validate_model.schema.causes import Cause, Diagnosis
from validate_model.schema.config import ModelConfig
from validate_model.schema.config_reading import read_config
from validate_model.schema.errors import CannotCheck
from validate_model.schema.evidence import Attempt, Meaning
from validate_model.schema.problems import Problem, shown, value_at
from validate_model.schema.results import Finding
from validate_model.schema.snapshot import CONFIG


def map_weights(case: Case, run: Run, config: ModelConfig) -> None:
    """Sets ``run.attempt`` to what the runtime does once every cause found is mended."""
    if code := _needs_repo_code(case, run):
        case.add([code], run.name)
        raise CannotCheck("the model is code in the repo, which runs only with --trust-remote-code")
    first = case.attempt(run.job)
    run.loads = first.clean and (run.job.tensors is not None or case.depth == "config")
    first = run.attempt = with_right_type(case, run, first)
    if (whole := _single_cause(case, run, config, first)) is not None:
        run.loads = False
        case.add([whole], None if whole is run.files.lost else run.name)
        if whole is run.files.lost:
            # Whatever else is wrong with the config needs no weights to show.
            run.job, run.files = replace(run.job, tensors=None), replace(run.files, lost=None)
            map_weights(case, run, config)
        return
    if not first.clean:
        from validate_model.inquiry.diagnosis import diagnose

        meaning: Meaning | None = case.ask("meaning.read", run.job.config)
        found = diagnose(case.attempt, run.job, first, meaning or _defaults_alone(case, run))
        run.job, run.attempt = found.job, found.attempt
        run.altered = any(cause.candidate.kind == "refused" for cause in found.causes)
        _report(case, run, found, meaning)
    elif run.files.lost:
        message = f"{run.files.lost.message}; {run.name} needs none of its tensors"
        update = {"severity": "warning", "effect": "none", "message": message}
        case.add([run.files.lost.model_copy(update=update)], run.name)
    if run.attempt.clean:
        case.add(_quantization_block(case, run, config, run.attempt), run.name)


def _defaults_alone(case: Case, run: Run) -> Meaning | None:
    """transformers refuses this config, but still knows its type's usual values."""
    usual: Meaning | None = case.ask(
        "meaning.read", {"model_type": run.job.config.get("model_type")}
    )
    return usual and replace(usual, values={})


def suspects_in(config: dict[str, Any]) -> list[Problem]:
    problems = read_config(json.dumps(config).encode()).problems
    return [problem for problem in problems if problem.kind in SUSPECT_KINDS]


def _needs_repo_code(case: Case, run: Run) -> Finding | None:
    name = run.job.config.get("model_file")
    if name is None:
        return None
    if not isinstance(name, str) or (
        case.depth != "config"
        and name not in case.snapshot.contents
        and case.options.trust_remote_code
    ):
        message = f"`model_file` is {shown(name)}, which is no Python file beside the config"
        return catalog.REPO_CODE(
            message, "Add the file, or remove the key.", file=CONFIG, subject="model_file"
        )
    if case.options.trust_remote_code:
        if name not in case.snapshot.contents:
            raise CannotCheck("the model is code in the repo, which --depth config does not fetch")
        return None
    message = f"the model is code in the repo (`model_file` is {shown(name)}), which was not run"
    return catalog.REPO_CODE(message, file=CONFIG, subject="model_file")


def _single_cause(case: Case, run: Run, config: ModelConfig, attempt: Attempt) -> Finding | None:
    """A cause that spoils the whole load, so that nothing is learnt by looking further."""
    failure, job = attempt.failure, run.job
    if failure and failure.phase in ("unsupported", "dependency"):
        if run.files.lost:
            case.add([run.files.lost])
        if config.model_type is None and job.config.get("model_type") is not None:
            return None  # its wrong type is a finding already
        if config.model_type is None:
            message = f"the config has no `model_type`, by which {run.name} chooses the model"
            return catalog.MODEL_TYPE_MISSING(message, file=CONFIG, subject="model_type")
        return mapping.unsupported(job, failure, runtime_with(config.model_type, besides=run.name))
    foreign = quantization.foreign_format(config, job.tensors)
    if foreign and job.tensors is None and foreign[0] not in run.runtime.profile.quant_methods:
        return quantization.foreign_finding(config, foreign, run.name)
    if foreign and case.depth == "config" and attempt.clean:
        reordered = value_at(job.config, ("quantization_config", "desc_act")) is True
        if reordered or (foreign[0] == "fp8" and case.ask("dry_run.drops_no_scales", job)):
            return quantization.foreign_finding(config, foreign, run.name)
    if attempt.clean or (failure and failure.phase == "build" and not foreign):
        if not attempt.clean and run.files.lost:
            return run.files.lost
        return None
    if run.files.lost:
        return run.files.lost
    if foreign and (not failure or failure.phase != "build" or "quant" in " ".join(failure.words)):
        return quantization.foreign_finding(
            config, foreign, run.name, failure.message if failure else ""
        )
    return mapping.unmerged_lora(job)


def _report(case: Case, run: Run, found: Diagnosis, meaning: Meaning | None) -> None:
    causes = _merged(found.causes)
    for cause, later in zip(
        causes, [*(c.config for c in causes[1:]), found.job.config], strict=False
    ):
        remaining = suspects_in(later)
        explained = [problem for problem in suspects_in(cause.config) if problem not in remaining]
        if explained and cause.candidate.kind in ("refused", "retyped"):
            case.suspects |= dict.fromkeys(explained, True)  # the config's own finding says it best
            run.altered |= any(problem.kind == "value" for problem in explained)
            continue
        for problem in explained:
            case.suspects.pop(problem, None)
        certain = is_certain(case, cause, found, meaning)
        finding = cause_finding(cause, run.name, repairable=certain)
        if certain:
            case.repairs.append((finding.rule, cause.candidate.changes))
        case.add([finding])
        # A key that is only absent misleads this runtime's defaults, and perhaps no other's.
        stated = any(value_at(cause.config, path) is not None for path in cause.candidate.changes)
        if cause.candidate.kind in ("renamed", "transposed") or (
            cause.candidate.kind in ("size", "flag") and stated
        ):
            cured = set(cause.before.mismatches) - set(cause.after.mismatches)
            run.misfits.append((finding, {m.kind for m in cured} or {"missing"}))
    attempt = found.attempt
    left = suspects_in(found.job.config)
    if attempt.mismatches:
        residue = list(mapping.mismatch_findings(attempt, case.snapshot.headers))
        case.add((finding for finding, _ in residue), run.name)
        run.misfits += residue
        run.loads = attempt.failure is None and attempt.behaviour is not None and not causes
    elif attempt.failure and not (left and case.suspects):
        finding = mapping.failure_finding(found.job, attempt.failure)
        case.add([finding], run.name)
        if mapping.lost_tensor(attempt.failure):
            run.misfits.append((finding, {"missing"}))
    if not attempt.clean:
        subjects = {problem.subject for problem in left}
        case.suspects |= {problem: True for problem in case.suspects if problem.subject in subjects}


def _merged(causes: tuple[Cause, ...]) -> list[Cause]:
    """Keys that the runtime asks for one after another are one cause."""
    merged: list[Cause] = []
    for cause in causes:
        last = merged[-1] if merged else None
        if last and last.candidate.kind == "missing-key":
            changes = last.candidate.changes | cause.candidate.changes
            # transformers' default for an absent size may not be the one that the weights fit.
            if cause.candidate.kind == "missing-key" or len(changes) == len(last.candidate.changes):
                # A value that the weights supplied in place of transformers' counts as a guess.
                corrected = () if cause.candidate.kind == "missing-key" else cause.candidate.changes
                guessed = (*last.candidate.guessed, *cause.candidate.guessed, *corrected)
                candidate = replace(last.candidate, changes=changes, guessed=guessed)
                merged[-1] = replace(last, candidate=candidate, after=cause.after)
                continue
        merged.append(cause)
    return merged


def _quantization_block(
    case: Case, run: Run, config: ModelConfig, attempt: Attempt
) -> list[Finding]:
    if run.job.tensors is not None:
        return list(quantization.stale_block(config, attempt, run.job.tensors)) if run.loads else []
    if config.quantization is None:
        return []
    settings = config.quantization.model_dump(
        include={"group_size", "bits", "mode"}, exclude_none=True
    )
    refusal = case.ask("dry_run.refusal_of", settings)
    message = f"MLX refuses the `quantization` settings {shown(settings)}: {refusal}"
    finding = catalog.QUANTIZATION_MISMATCH(message, file=CONFIG, subject="quantization")
    return [finding] if refusal else []
