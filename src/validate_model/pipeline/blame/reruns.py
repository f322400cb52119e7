"""Rerun one runtime's check with one thing changed, and see whether a finding disappears."""

from dataclasses import dataclass, replace

from validate_model.analysis.uses import TriedUse
from validate_model.loaders.targets import Target
from validate_model.pipeline.command_requests import parsed_command, request_for
from validate_model.pipeline.session import Session
from validate_model.rules.judging import failure_behind, judge
from validate_model.runtimes.registry import Runtime, Selection
from validate_model.schema.commands import Command
from validate_model.schema.errors import CannotCheck, UsageError
from validate_model.schema.evidence import Evidence
from validate_model.schema.options import USES, Access, Judging, ReferenceCheck, Serving
from validate_model.schema.request import Request
from validate_model.schema.results import Finding, Stage
from validate_model.schema.workload import Workload
from validate_model.worker.protocol import Failure

# Stages that a rerun skips: they are slow, and none of their findings is experimented on.
_LEFT_OUT = (
    "memory",
    "kernels",
    "speed",
    "oldest",
    "publishing",
    "against",
    "scan",
    "options",
    "loss",
)


def same_fault(one: Finding, other: Finding) -> bool:
    """Whether two findings, perhaps of two runs, are about the same thing."""
    return (one.rule, one.subject) == (other.rule, other.subject)


def harmful_findings(evidence: Evidence) -> list[Finding]:
    """List one runtime's errors, and its warnings of a crash, wrong output or a command's flags."""
    findings = (finding for finding, _ in judge(evidence))
    own = (f for f in findings if f.runtime in (None, evidence.runtime) and f.severity != "info")
    return [
        f
        for f in own
        if f.effect != "none" or f.severity == "error" or f.rule.startswith("command")
    ]


@dataclass(frozen=True)
class Reruns:
    """Reruns the check of one runtime. ``first`` is the evidence from the original run."""

    session: Session
    request: Request
    first: Evidence

    def run(
        self,
        *,
        runtime: Runtime | None = None,
        target: Target | None = None,
        command: Command | None = None,
        about: Finding | None = None,
    ) -> Evidence | None:
        """Rerun with another runtime, target or command. Returns None if the rerun is impossible.

        If ``about`` is given, only the required uses and that finding's own use are tried.
        """
        is_same_release, given = runtime is None, self.request
        runtime = replace(runtime or self.first[Runtime], one_of_several=False)
        kept = given.options.only(Access, Judging, Serving, ReferenceCheck)
        adapter = None if given.options.against else given.options.adapter
        kept = replace(kept, adapter=adapter, base=given.options.base)
        request = replace(given, options=replace(kept, context_length=given.options.context_length))
        session = self.session.leaving_out(_LEFT_OUT)
        try:
            if command or (not is_same_release and given.get(Command)):
                parsed = parsed_command(session, command or self.first[Command], runtime)
                request = request_for(parsed, request)
            if about:
                request = request.plus(_narrowed(request, about))
            target = target or self.first[Target]
            found = session.examine(target, request.plus(Selection((runtime,))))
        except (CannotCheck, UsageError):
            return None
        return found.about(runtime.label)

    def fails_otherwise(self, failure: Failure, again: Evidence | None, changed: str) -> bool:
        """Whether a rerun fails, with neither this exception nor one about the ``changed`` key."""
        if again is None or any(s.missed and not s.blocked for s in again.all(Stage)):
            return False
        errors = [f for f in harmful_findings(again) if f.severity == "error"]
        key = changed.rpartition(".")[2].lstrip("-").replace("-", "_")
        later = [str(failure_behind(one, again) or "") for one in errors]
        return bool(errors) and not any(text == str(failure) or key in text for text in later)

    def is_cured(self, finding: Finding, again: Evidence | None) -> bool:
        """Whether the rerun ``again`` clears a finding, with no new error or newly missed stage."""
        if again is None:
            return False
        before, after = harmful_findings(self.first), harmful_findings(again)
        new = [
            f for f in after if f.severity == "error" and not any(same_fault(f, b) for b in before)
        ]
        was_missed = {stage.name for stage in self.first.all(Stage) if stage.missed}
        is_explained = any(f.severity == "error" for f in after)
        missed = [
            stage
            for stage in again.all(Stage)
            if stage.missed
            and not (stage.name in was_missed and (is_explained or not stage.blocked))
        ]
        uses = (use for use in again.all(TriedUse) if use.name == finding.subject)
        is_untried = any(use.outcome.status == "unchecked" for use in uses)
        return not (new or missed or is_untried or any(same_fault(finding, f) for f in after))


def _narrowed(request: Request, finding: Finding) -> Workload:
    """Limit the workload to the required uses, plus the use that the finding is about."""
    workload = request.get(Workload) or Workload.of(request.options)
    # A command needs these two only where a flag asks for them, which an experiment may drop.
    is_by_flag = request.get(Command) and finding.subject in ("kv-quant", "draft")
    use = (str(finding.subject),) if finding.subject in USES and not is_by_flag else ()
    return replace(workload, tries_every_use=False, need=(*workload.need, *use))
