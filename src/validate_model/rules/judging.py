"""Turn evidence into findings: run every check, and drop the superseded claims."""

import functools
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Any, NamedTuple, get_args

from validate_model.analysis.commands.outputs import WrittenModel
from validate_model.analysis.meaning.past_faults import PastFault
from validate_model.analysis.memory.peaks import PredictedPeak
from validate_model.analysis.prediction.predicted_files import ReusedRun
from validate_model.analysis.repo.adapter_layouts import AdapterBase
from validate_model.analysis.repo.weight_files import WeightFile, WeightFiles
from validate_model.rules.rule import CHECKS, MISFITS, Check, Claim, Rule
from validate_model.runtimes.registry import Runtime
from validate_model.schema.edits import Edit
from validate_model.schema.evidence import Evidence
from validate_model.schema.options import Options
from validate_model.schema.results import Finding
from validate_model.schema.secrets import safe_to_report
from validate_model.schema.snapshot import CONFIG
from validate_model.worker.protocol import Failure

_BROKEN_OUTPUT_FIX = "The command itself does this: try it with other flags, or on another release."
# These rules predict a crash of the real command that the dry run cannot hit, so they never explain
# a failure of the dry run.
_NEVER_HIT_IN_DRY_RUN = ("memory-limit", "output-unusable", "split-fails", "metal-fault")
_SEVERITY_RANK = {"info": 0, "warning": 1, "error": 2}


class JudgedFinding(NamedTuple):
    """A finding, with the edits that would repair it."""

    finding: Finding
    edits: tuple[Edit, ...]


class _MadeClaim(NamedTuple):
    check: Check
    claim: Claim
    runtime: str | None
    borrowed: bool = False

    @property
    def severity(self) -> str:
        return self.claim.severity or self.check.rule.severity


def judge(evidence: Evidence) -> list[JudgedFinding]:
    """Return the findings and their repairs. An ignored rule neither appears nor hides another."""
    ignored = options.ignore if (options := evidence.get(Options)) else ()
    return [
        JudgedFinding(_finding(made, evidence), made.claim.edits)
        for made in _not_superseded(evidence, ignored)
    ]


def failure_behind(finding: Finding, evidence: Evidence) -> Failure | None:
    """Return the exception that the runtime raised, if the finding is about one."""
    claims = _not_superseded(evidence, ())
    return next((m.claim.failure for m in claims if _finding(m, evidence) == finding), None)


def errors_in(evidence: Evidence) -> list[Finding]:
    """The findings of severity ``error`` that the evidence gives."""
    return [finding for finding, _ in judge(evidence) if finding.severity == "error"]


def _not_superseded(evidence: Evidence, ignored: Collection[str]) -> list[_MadeClaim]:
    claims = [made for made in _claims(evidence, ignored) if made.check.rule.name not in ignored]
    superseding = [made for made in claims if made.check.supersedes]
    own = [made for made in claims if not made.borrowed]
    standing = []
    with_errors: set[str | None] = set()
    for made in claims:
        rule = made.check.rule
        names = {rule.name, MISFITS} if made.claim.misfit else {rule.name}
        superseded = any(
            names & set(other.check.supersedes)
            and (None in (made.runtime, other.runtime) or made.runtime == other.runtime)
            and _SEVERITY_RANK[other.severity] >= _SEVERITY_RANK[made.severity]
            for other in superseding
        )
        explained = rule.vague and not made.borrowed and {None, made.runtime} & with_errors
        repeated = (
            made.borrowed
            and rule.shared
            and made.runtime
            and any(
                (other.check.rule, other.runtime) == (rule, made.runtime)
                and _SEVERITY_RANK[other.severity] >= _SEVERITY_RANK[made.severity]
                for other in own
            )
        )
        if made.claim.independent or not (superseded or explained or repeated):
            standing.append(made)
        if made.severity == "error":
            with_errors.add(made.runtime)
    return _without_explained_symptoms(standing)


def _without_explained_symptoms(claims: list[_MadeClaim]) -> list[_MadeClaim]:
    """Drop each symptom claim if another error for the same runtime explains the crash."""
    crashing = {
        made.runtime
        for made in claims
        if (made.severity, made.claim.effect or made.check.rule.effect) == ("error", "crash")
        if not made.claim.is_symptom and made.check.rule.name not in _NEVER_HIT_IN_DRY_RUN
    }
    return [m for m in claims if not (m.claim.is_symptom and {None, m.runtime} & crashing)]


def _claims(evidence: Evidence, ignored: Collection[str]) -> Iterator[_MadeClaim]:
    # Cache the lookups: there may be a thousand facts, and each one's checks look up other facts.
    find: Callable[..., Any] = functools.cache(
        lambda runtime, kind: evidence.about(runtime).get(kind)
    )
    for runtime, fact in evidence.entries:
        if isinstance(fact, ReusedRun):
            yield from _borrowed(fact, find(runtime, Runtime), ignored)
        elif isinstance(fact, AdapterBase):
            for made in _not_superseded(fact.evidence, ignored):
                message = f"in the base model: {made.claim.message}"
                yield made._replace(claim=replace(made.claim, message=message, file=None, edits=()))
        elif isinstance(fact, WrittenModel):
            yield from _new_in_the_output(fact, ignored)
        for check in CHECKS.get(type(fact), ()):
            needed = [
                (find(runtime, (get_args(kind) or [kind])[0]), get_args(kind))
                for kind in check.needs
            ]
            if all(found is not None or optional for found, optional in needed):
                for claim in check.test(fact, *(found for found, _ in needed)):
                    claim = _for_lenient_loader(claim, find(runtime, Runtime))
                    claim = _with_fixing_release(claim, check.rule, evidence.about(runtime))
                    yield _MadeClaim(
                        check, claim, None if claim.general else claim.runtime or runtime
                    )


def _new_in_the_output(written: WrittenModel, ignored: Collection[str]) -> Iterator[_MadeClaim]:
    """Yield the claims about a command's output model, except those true of its source too."""
    for made in _not_superseded(written.evidence, ignored):
        if (made.check.rule.name, made.claim.subject) not in written.known:
            message = f"in the model that it would write: {made.claim.message}"
            # A rule's usual fix assumes that the model exists, but this one is not written yet.
            fix = _BROKEN_OUTPUT_FIX if made.severity == "error" else made.claim.fix
            claim = replace(made.claim, message=message, fix=fix, file=None, edits=())
            # The source lacks this fault, so the command brings it about.
            yield made._replace(claim=replace(claim, independent=True, blame="command"))


def _with_fixing_release(claim: Claim, rule: Rule, evidence: Evidence) -> Claim:
    """Add to a claim's fix the release that fixes it, if the same fault is on record."""
    for fault in (past.fault for past in evidence.all(PastFault)):
        is_same = re.search(fault.error, claim.message) if fault.error else fault.rule == rule.name
        if is_same and fault.mended_in and fault.rule != "known-issue":
            ends = "has it" if fault.rule == "unsupported-architecture" else "fixes this"
            release = f"{evidence[Runtime].name} {fault.mended_in}"
            return replace(claim, fix=f"{claim.fix or rule.fix} {release} {ends}.")
    return claim


def _for_lenient_loader(claim: Claim, runtime: Runtime | None) -> Claim:
    """Downgrade a mismatch from a crash to wrong output, if the loader does not check for it."""
    support = runtime and runtime.task.runtimes.get(runtime.name)
    if support and support.lenient and claim.misfit and "shape" not in claim.misfit:
        message = f"{claim.message}; the loader does not complain"
        return replace(claim, message=message, effect="wrong-output")
    return claim


def _borrowed(
    borrowed: ReusedRun, predicted: Runtime, ignored: Collection[str]
) -> Iterator[_MadeClaim]:
    """Yield the claims from an executed runtime's evidence that apply to a predicted runtime."""
    run, facts = borrowed.run, borrowed.config.facts
    # Leave out the weight file facts, since the predicted runtime has its own. Leave out the peak
    # memory too: it differs between runtimes, though its lower bound does not.
    entries = tuple(
        entry
        for entry in run.entries
        if entry.runtime in (None, run.runtime)
        and not isinstance(entry.fact, WeightFiles | WeightFile | PredictedPeak)
    )
    for made in _not_superseded(Evidence(entries, run.runtime).plus(predicted), ignored):
        claim, rule = made.claim, made.check.rule
        shared = rule.shared or (rule.in_chat and facts.tokenizer.renders_chat)
        carried = made._replace(runtime=predicted.label, borrowed=True)
        if made.runtime != run.runtime:
            if borrowed.part == "general" and made.runtime in (None, predicted.label):
                yield made._replace(borrowed=True)
        elif borrowed.part == "misfits" and claim.misfit:
            yield from (
                carried._replace(claim=taken) for taken in _with_predicted_effect(claim, borrowed)
            )
        elif borrowed.part == "shared" and (shared if claim.shared is None else claim.shared):
            yield carried


def _with_predicted_effect(claim: Claim, borrowed: ReusedRun) -> Iterator[Claim]:
    """Restate a mismatch claim with its effect in the predicted runtime; drop it if harmless."""
    policy, kinds = borrowed.config.facts.tensors, claim.misfit
    key = (claim.subject or "").removeprefix("text_config.")
    optional = claim.file == CONFIG and (key == "head_dim" or key.endswith("_bias"))
    if optional and key not in borrowed.config.fields and "unexpected" not in kinds:
        return
    config = borrowed.config
    # The predicted runtime builds no `lm_head` for a tied model of this architecture, even if the
    # executed runtime always does.
    ties = config.architecture in policy.keeps_head and config.stated("tie_word_embeddings") is True
    if ties and key == "lm_head.weight" and kinds == {"missing"}:
        return
    by_kind = {"missing": policy.missing, "unexpected": policy.unexpected, "dtype": policy.dtype}
    effects = {by_kind.get(kind) or policy.sizes.get(key, "crash") for kind in kinds}
    # Ignoring extra tensors is not harmless if a correct config would use them.
    if kinds == {"unexpected"} and effects == {"none"} and claim.file == CONFIG:
        effects = {"wrong-output"}
    if effects - {"none"}:
        yield replace(claim, effect="crash" if "crash" in effects else "wrong-output")


def _finding(made: _MadeClaim, evidence: Evidence) -> Finding:
    claim, rule = made.claim, made.check.rule
    # Nothing was run on a predicted runtime, so nothing shows whether it or the repo is at fault.
    runtime = evidence.about(made.runtime).get(Runtime) if made.runtime else None
    is_predicted = runtime is not None and not runtime.is_executed and not made.borrowed

    def quoted(text: str, limit: int = 1500) -> str:
        """Make text safe to report: a rule may quote a repo's value, which may be a secret."""
        return safe_to_report(text)[:limit]

    return Finding(
        rule=rule.name,
        severity=claim.severity or rule.severity,
        effect="none" if made.severity == "info" else claim.effect or rule.effect,
        runtime=made.runtime,
        file=claim.file and quoted(claim.file),
        folder=claim.folder and quoted(claim.folder),
        line=claim.line,
        subject=claim.subject and quoted(claim.subject, 300),
        message=quoted(claim.message),
        fix=quoted(claim.fix or rule.fix),
        blame=None if is_predicted else claim.blame or rule.blame,
        works_in=claim.works_in,
    )
