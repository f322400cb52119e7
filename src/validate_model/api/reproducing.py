"""``--explain`` with a model or a command: reproduce the pasted error, and find its cause."""

import sys
from collections.abc import Callable
from pathlib import Path

from validate_model.analysis.blame.same_error import shows_error
from validate_model.api.checking import check, check_command
from validate_model.api.pasted_errors import PastedError
from validate_model.pipeline.stage import skip
from validate_model.schema.commands import Command, command_named, declared_commands
from validate_model.schema.options import Progress
from validate_model.schema.request import ErrorToReproduce, Request
from validate_model.schema.results import Finding, Result, verdict_of

# For each use, a regex for the traceback frames which show that it was active.
_FRAME_PATTERN_BY_USE = {
    "kv-quant": r"quantize_kv_cache|to_quantized|quantized_scaled_dot",
    "draft": r"speculative",
    "batch": r":(merge|filter|extend|extract|batch_generate)$",
    "prompt-cache": r"(trim|save|load)_prompt_cache",
    "tools": r"tool_parsers/",
}
# For each kind of job: the arguments it always needs, and those to add if a frame matches.
_ARGUMENTS: dict[str, tuple[list[str], dict[str, list[str]]]] = {
    "convert": (["--mlx-path", "validate-model-output"], {":quantize_model": ["-q"]}),
    "train": (["--train", "--num-layers", "1"], {"dora": ["--fine-tune-type", "dora"]}),
    "generate": (
        [],
        {_FRAME_PATTERN_BY_USE["kv-quant"]: ["--kv-bits", "4", "--quantized-kv-start", "0"]},
    ),
    "chat": ([], {}),
    "serve": ([], {_FRAME_PATTERN_BY_USE["kv-quant"]: ["--kv-bits", "4"]}),
}


def reproduce_with(text: str, dry_run: Callable[[Request], Result], request: Request) -> Result:
    """Dry-run the user's own command for the error or the symptom in ``text``."""
    pasted = PastedError.of(text)
    return _judged(dry_run(_in_its_environment(pasted, request, has_command=True)), pasted)


def reproduce(text: str, subject: str, request: Request, progress: Progress) -> Result:
    """Check a model for the error or the symptom in ``text``."""
    pasted = PastedError.of(text)
    request = _in_its_environment(pasted, request, has_command=False)
    if (command := _command_in(pasted, subject)) and not request.options.adapter:
        return _judged(check_command(command, request, progress), pasted)
    needed = dict.fromkeys((*request.options.need, *_uses_in(pasted)))
    return _judged(check(subject, request.with_options(need=tuple(needed)), progress), pasted)


def _in_its_environment(pasted: PastedError, request: Request, *, has_command: bool) -> Request:
    """Default to the traceback's runtime, and to its venv if that exists on this machine."""
    options, python = request.options, pasted.local_python
    is_ours = python is not None and Path(python).parents[1] == Path(sys.prefix)
    is_pinned = options.python or any("@" in spec for spec in options.runtimes)
    runtimes = options.runtimes or tuple(filter(None, [None if has_command else pasted.runtime]))
    python = options.python if is_pinned or is_ours else python
    return request.with_options(runtimes=runtimes, python=python).plus(
        ErrorToReproduce(pasted.line)
    )


def _uses_in(pasted: PastedError) -> list[str]:
    by_frames = [
        name for name, pattern in _FRAME_PATTERN_BY_USE.items() if pasted.passes_through(pattern)
    ]
    return by_frames or [known.use for known in [pasted.known] if known and known.use]


def _command_in(pasted: PastedError, model: str) -> Command | None:
    """Rebuild the command that the traceback came from, for ``model``; None if there is none."""
    for name, declared in declared_commands().items():
        entry = r"[/.]" if declared.job == "serve" else r"(/\w+)?\.py:(main|run|convert)$"
        is_entered = pasted.passes_through(f"/{name.replace('.', '/')}{entry}")
        # Speculative decoding needs a second model. A plain check can stub it; a command cannot.
        if is_entered and declared.job in _ARGUMENTS and "draft" not in _uses_in(pasted):
            usual, by_frame = _ARGUMENTS[declared.job]
            called_for = (
                words for frame, words in by_frame.items() if pasted.passes_through(frame)
            )
            flag = "--hf-path" if declared.job == "convert" else "--model"
            return command_named(name, [flag, model, *usual, *(w for ws in called_for for w in ws)])
    return None


def _judged(result: Result, pasted: PastedError) -> Result:
    """Mark a result as failed if it reproduces the error or symptom, and as incomplete if not."""
    known, symptom = pasted.known, pasted.symptom
    rules = {
        *(known.rules if known else ()),
        *(c.rule for c in (symptom.causes if symptom else ())),
    }

    def matches_pasted_error(finding: Finding) -> bool:
        if symptom:
            is_vague = symptom.any_wrong_output and finding.effect == "wrong-output"
            return finding.rule in rules or is_vague
        # A warning about a different crash does not count as the cause of the pasted error.
        return (
            finding.rule in rules
            or any(issue.cause in finding.message for _, issue in pasted.issues)
            or shows_error(finding.message, pasted.last_error)
            or finding.subject in ("request", *_uses_in(pasted))
        )

    findings = [
        f.model_copy(update={"severity": "error"})
        if f.severity == "warning" and matches_pasted_error(f)
        else f
        for f in result.findings
    ]
    stages = list(result.stages)
    errors = [finding for finding in findings if finding.severity == "error"]
    if errors and rules | set(_uses_in(pasted)) and not any(map(matches_pasted_error, errors)):
        reason = "it was not seen to recur; the model has another fault, which is to be fixed first"
        stages.append(skip("explain", reason, code="not-reproduced"))
    elif not errors and not result.obstacles:
        reason = "it did not recur here; give the whole command after --dry-run, and --python"
        stages.append(skip("explain", reason, code="not-reproduced"))
    verdict = verdict_of(findings, stages, strict=False)
    runtimes = [runtime.model_copy(update={"verdict": verdict}) for runtime in result.runtimes[:1]]
    changed = {"findings": tuple(findings), "stages": tuple(stages), "verdict": verdict}
    return result.model_copy(update=changed | {"runtimes": (*runtimes, *result.runtimes[1:])})
