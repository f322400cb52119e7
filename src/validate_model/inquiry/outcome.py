"""From a finished case to its result."""

import functools
from collections.abc import Callable

from validate_model.inquiry.case import Case
from validate_model.rules.publishing import redacted
from validate_model.runtimes.registry import Runtime
from validate_model.schema.json_edit import key_lines
from validate_model.schema.json_text import read_object
from validate_model.schema.problems import KeyPath
from validate_model.schema.results import (
    Finding,
    Measurements,
    Result,
    RuntimeVerdict,
    encodable,
    verdict_of,
)
from validate_model.schema.snapshot import (
    ADAPTER_CONFIG,
    CONFIG,
    GENERATION_CONFIG,
    TOKENIZER_CONFIG,
)

_SEVERITIES = ("error", "warning", "info")
_STAGE_ORDER = "config files mapping trace meaning tokenizer scan forward generation".split()
_SETTINGS_FILES = (CONFIG, GENERATION_CONFIG, TOKENIZER_CONFIG, ADAPTER_CONFIG)


def result_of(case: Case) -> Result:
    kept = dict.fromkeys(
        labelled
        for f in case.findings
        if f.rule not in case.options.ignore
        for labelled in _labelled(case, f)
    )
    lines = functools.cache(functools.partial(_line_finder, case))
    findings = sorted(
        (_redacted(_located(f, lines)) for f in kept), key=lambda f: _SEVERITIES.index(f.severity)
    )
    case.stages = [
        stage.model_copy(update={"reason": stage.reason and redacted(stage.reason)})
        for stage in case.stages
    ]
    ranks = {name: rank for rank, name in enumerate(_STAGE_ORDER)}
    stages = sorted(dict.fromkeys(case.stages), key=lambda stage: ranks.get(stage.name, len(ranks)))
    return Result(
        target=encodable(case.snapshot.name),
        revision=case.snapshot.revision,
        verdict=verdict_of(findings, stages, strict=case.options.strict),
        depth=case.depth,
        runtimes=tuple(_runtime_verdict(case, runtime, findings) for runtime in case.runtimes),
        stages=tuple(stages),
        findings=tuple(findings),
        measurements=Measurements(**case.measurements),
    )


def _labelled(case: Case, finding: Finding) -> list[Finding]:
    """What holds for a runtime holds for each version of it that is checked."""
    labels = [
        runtime.label
        for runtime in case.runtimes
        if runtime.name == finding.runtime and not runtime.obstacle
    ]
    return [finding.model_copy(update={"runtime": label}) for label in labels] or [finding]


def _redacted(finding: Finding) -> Finding:
    """Any rule may quote a value from the repo, and that value may be a secret."""
    texts = {name: getattr(finding, name) for name in ("message", "fix", "subject", "file")}
    return finding.model_copy(update={name: redacted(text) for name, text in texts.items() if text})


def _line_finder(case: Case, file: str) -> Callable[[KeyPath], int | None]:
    document = read_object(case.snapshot.contents.get(file, b""))
    return key_lines(document.text if document.value else "{}")


def _located(finding: Finding, lines: Callable[[str], Callable[[KeyPath], int | None]]) -> Finding:
    if finding.line or not finding.subject or finding.file not in _SETTINGS_FILES:
        return finding
    first, _, rest = finding.subject.partition(".")
    # A layer's path in a quantization block is one key, dots and all.
    path = (first, rest) if first == "quantization" else tuple(finding.subject.split("."))
    return finding.model_copy(update={"line": lines(finding.file)(path)})


def _runtime_verdict(case: Case, runtime: Runtime, findings: list[Finding]) -> RuntimeVerdict:
    own = [f for f in findings if f.runtime in (None, runtime.label) and f.severity != "info"]
    stages = [stage for stage in case.stages if stage.runtime in (None, runtime.label)]
    verdict = verdict_of(own, stages, strict=case.options.strict)
    reasons = (
        [s.reason for s in stages if s.missed]
        if verdict == "incomplete"
        else [f.message for f in own]
    )
    notes = [stage.reason for stage in stages if stage.status == "ran"]
    return RuntimeVerdict(
        name=runtime.name,
        version=runtime.version,
        basis=runtime.profile.basis,
        verdict=verdict,
        reason=next(filter(None, [*reasons, *notes]), None),
    )
