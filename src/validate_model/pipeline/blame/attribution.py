"""Attribute each finding to the repo, release, command or data, and reword it to match."""

import re
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from validate_model.analysis.blame.revisions import Revision
from validate_model.analysis.diagnosis.causes import LoadResult
from validate_model.analysis.uses import MendedUse, TriedUse
from validate_model.pipeline.blame.experiments import Experiment, experiments_on
from validate_model.pipeline.blame.reruns import Reruns, harmful_findings
from validate_model.pipeline.blame.silent_faults import silent_differences
from validate_model.pipeline.preparing import prepare_runtime
from validate_model.pipeline.session import Session
from validate_model.rules import RULES
from validate_model.rules.judging import failure_behind
from validate_model.runtimes.registry import Runtime, Selection, installed_version, resolve
from validate_model.schema import limits
from validate_model.schema.commands import Command
from validate_model.schema.evidence import About, Evidence
from validate_model.schema.request import Request
from validate_model.schema.results import Finding
from validate_model.schema.secrets import safe_to_report
from validate_model.worker.protocol import Failure

# These rules blame the tensors. Their message is untrue if another release loads the same tensors.
_ABOUT_TENSORS = re.compile(r"tensor-|quantization-mismatch|shape-mismatch|flag-mismatch")
_OTHER_RUNTIME = re.compile(r"`--runtime ([\w-]+)`")
# Rules that get no experiments: their findings already name the cause, or a rerun on another
# release does not check for them.
_NOT_EXPERIMENTED_ON = (
    *("memory-limit", "metal-fault", "output-unusable", "repo-code", "split-fails", "secret"),
    *("upload-omits", "conversion-diverges", "conversion-drift", "adapter-lost", "adapter-harms"),
    *("weights-non-finite", "weights-zero", "context-too-long", "model-card", "upload-clutter"),
)


def attribute(session: Session, request: Request, evidence: Evidence) -> Iterator[About]:
    """Run experiments on each executed runtime's findings, and yield the resulting facts."""
    for runtime in evidence[Selection].runtimes:
        if runtime.is_executed and not (runtime.obstacle or runtime.other_task):
            reruns = Reruns(session, request, evidence.about(runtime.label).plus(runtime))
            yield from (About(runtime.label, fact) for fact in _Inquiry(reruns).facts())


@dataclass
class _Inquiry:
    """The experiments on one runtime's findings, which share a deadline."""

    reruns: Reruns
    shipped: Evidence | None = None
    _deadline: float = 0.0

    def facts(self) -> Iterator[object]:
        """Yield the revised findings, and any difference in output from the shipped release."""
        first = self.reruns.first
        findings = [f for f in harmful_findings(first) if f.rule not in _NOT_EXPERIMENTED_ON]
        self.shipped = self._on_the_shipped_release()
        self._deadline = time.monotonic() + limits.SEARCH_SECONDS
        revisions = [Revision(finding, self._revised(finding)) for finding in findings]
        yield from revisions
        if self.shipped is None:
            return
        yield from self._uses_fixed_by_upgrade(self.shipped)
        # A known wrong-output finding is more specific than a report that two releases differ.
        if not any(f.blame == "release" and f.effect == "wrong-output" for _, f in revisions):
            yield from silent_differences(self.reruns.session, first, self.shipped)

    def _on_the_shipped_release(self) -> Evidence | None:
        """Rerun the check on the release installed with validate-model, if another was tested."""
        tested, command = self.reruns.first[Runtime], self.reruns.first.get(Command)
        is_app = bool(command and command.declared.app)
        if tested.environment.kind == "ours" or is_app or not installed_version(tested.name):
            return None
        session = self.reruns.session
        ours = prepare_runtime(session, Runtime(tested.profile, None, task=tested.task))
        if ours.obstacle or (ours.version, ours.mlx) == (tested.version, tested.mlx):
            return None
        session.progress(f"trying the same on {ours.name} {ours.version}")
        return self.reruns.run(runtime=ours)

    def _revised(self, finding: Finding) -> Finding:
        failure = failure_behind(finding, self.reruns.first)
        is_open = finding.blame is None and finding.effect == "crash"
        if self.shipped and (
            self._is_cured_by_release(finding) or self._loads_only_on_shipped_release(finding)
        ):
            # The release is at fault, but the config key or flag that triggers the bug is still
            # worth reporting.
            names_none = is_open or finding.blame == "data"
            trigger = self._first_cure(finding, failure)[0] if names_none else None
            return self._blamed_on_release(finding, failure, trigger, self.shipped[Runtime])
        if advised := _OTHER_RUNTIME.search(finding.fix):
            return self._with_tried_advice(finding, advised[1])
        if not is_open or (failure is None and self.reruns.first.get(Command) is None):
            return finding
        cure, tried = self._first_cure(finding, failure)
        if cure:
            return _blamed_by_experiment(finding, cure)
        return _with_unknown_cause(finding, failure, tried, self.shipped) if failure else finding

    def _is_cured_by_release(self, finding: Finding) -> bool:
        return self.reruns.is_cured(finding, self.shipped)

    def _loads_only_on_shipped_release(self, finding: Finding) -> bool:
        """Whether tensors that the tested release rejects load on the shipped release.

        Failures after the load do not count.
        """
        here, there = (
            self.reruns.first.get(LoadResult),
            self.shipped and self.shipped.get(LoadResult),
        )
        return bool(
            _ABOUT_TENSORS.match(finding.rule) and here and there and there.works and not here.works
        )

    def _first_cure(
        self, finding: Finding, failure: Failure | None
    ) -> tuple[Experiment | None, Counter[str]]:
        """Return the first experiment that clears the finding, and the failed tries by kind."""
        tried = Counter[str]()
        for experiment in experiments_on(self.reruns, finding, failure):
            if time.monotonic() > self._deadline:
                break
            self.reruns.session.progress(f"looking for the cause: {experiment.subject}")
            again = experiment.run()
            if self.reruns.is_cured(finding, again):
                return replace(
                    experiment, advice=f"{experiment.advice}: that was tried, and works"
                ), tried
            changed = experiment.subject if experiment.is_pointed_at else None
            if failure and changed and self.reruns.fails_otherwise(failure, again, changed):
                advice = f"Correct `{changed}`. Without it this error goes, and another comes"
                return replace(experiment, advice=advice), tried
            tried[experiment.kind] += 1
        return None, tried

    def _blamed_on_release(
        self, finding: Finding, failure: Failure | None, trigger: Experiment | None, ours: Runtime
    ) -> Finding:
        """Reword a finding to blame the tested release, and advise an upgrade."""
        tested, message = self.reruns.first[Runtime], finding.message.rstrip(".")
        if _ABOUT_TENSORS.match(finding.rule):
            message = self._describe_load_failure() or message
        message += f". It is brought on by {trigger.cause}" if trigger else ""
        message += (
            f". {_describe_raise_site(failure)}"
            if failure and failure.place and not trigger
            else ""
        )
        has_command = self.reruns.first.get(Command)
        same = "the same files and command work" if has_command else "the same files work"
        same = same if self._is_cured_by_release(finding) else "the same files load"
        # Another error may stop them on both releases.
        works = not any(f.severity == "error" for f in harmful_findings(self.shipped or Evidence()))
        name, version = (
            ("mlx", ours.mlx) if ours.version == tested.version else (ours.name, ours.version)
        )
        fix = f"Upgrade to {name} {version}, on which {same}; they are not at fault."
        if not works and self._is_cured_by_release(finding):
            fix = f"Upgrade to {name} {version}, which does not have this fault."
        if mended := re.search(r" \S+ \S+ (fixes this|has it)\.$", f" {finding.fix}"):
            fix += mended[0]
        if "`--fix`" in finding.fix or (trigger and trigger.blame == "command"):
            cure = (
                f"{trigger.advice}."
                if trigger
                else finding.fix.removesuffix(mended[0] if mended else "")
            )
            fix += f" To stay on {tested.version}: {cure[0].lower()}{cure[1:]}"
        return _updated(
            finding, message=message, fix=fix, blame="release", works_in=version if works else None
        )

    def _describe_load_failure(self) -> str | None:
        """Describe the first tensor that the tested loader mishandles, without guessing why."""
        first = self.reruns.first
        if (load := first.get(LoadResult)) is None:
            return None
        seen = self.reruns.session.workers(first).worker.lazy_load(load.stated)
        runtime, stored = first[Runtime], load.stated.tensors or {}
        who = f"the loader of {runtime.name} {runtime.version}"
        if not seen.mismatches:
            return f"{who} raises {seen.failure}" if seen.failure else None
        wrong, count = seen.mismatches[0], len(seen.mismatches)
        more = f", and {count - 1:,} more tensors do not fit" if count > 1 else ""
        layer = wrong.name.rpartition(".")[0]
        scales = f"{layer}.scales"
        is_unpacked = wrong.dtype == "uint32" and wrong.expected[-1:] > wrong.found[-1:]
        if is_unpacked and all(m.name != scales for m in seen.mismatches):
            return f"{who} drops or misreads the scales of the quantized `{layer}`{more}"
        did = {
            "missing": f"wants `{wrong.name}`, which it does not find or make",
            "unexpected": f"{'keeps' if wrong.name in stored else 'makes'} `{wrong.name}`, for "
            "which its model has no place",
        }
        shapes = f"takes `{wrong.name}` as {wrong.found}, and its model has {wrong.expected}"
        return f"{who} {did.get(wrong.kind, shapes)}{more}"

    def _with_tried_advice(self, finding: Finding, name: str) -> Finding:
        """Rerun on the runtime that a finding recommends, and withdraw the advice if it fails."""
        tested = self.reruns.first[Runtime]
        if self.reruns.first.get(Command) or name not in tested.task.runtimes:
            return finding
        other = prepare_runtime(self.reruns.session, replace(resolve(name), task=tested.task))
        if other.obstacle or not other.is_executed or not (run := self.reruns.run(runtime=other)):
            return finding
        if error := next((f for f in harmful_findings(run) if f.severity == "error"), None):
            fix = f"Use transformers. {name} was tried, and fails too: {error.message}"
            return _updated(finding, fix=fix)
        return finding

    def _uses_fixed_by_upgrade(self, shipped: Evidence) -> Iterator[MendedUse]:
        """Yield upgrade advice for each use that fails here but works on the shipped release."""
        ours, works = shipped[Runtime], {u.name: u.outcome.status for u in shipped.all(TriedUse)}
        advice = f"Upgrade to {ours.name} {ours.version}, on which it works."
        for use in self.reruns.first.all(TriedUse):
            if use.outcome.status in ("crashes", "wrong") and works.get(use.name) == "works":
                yield MendedUse(use.name, advice)


def _updated(finding: Finding, **changes: str | None) -> Finding:
    safe = {key: value and safe_to_report(value) for key, value in changes.items()}
    return finding.model_copy(update=safe)


def _blamed_by_experiment(finding: Finding, cure: Experiment) -> Finding:
    """Reword a finding with the cause and the fix that an experiment confirmed."""
    tried = f"{cure.advice}."
    has_own_advice = finding.fix != RULES[finding.rule].fix
    is_about_repo = cure.blame == "repo"
    return _updated(
        finding,
        message=f"{finding.message.rstrip('.')}. It is brought on by {cure.cause}",
        fix=finding.fix if has_own_advice and not is_about_repo else tried,
        blame=cure.blame,
        subject=cure.subject if finding.rule == "runtime-failure" else finding.subject,
        file=cure.file or finding.file,
    )


def _describe_raise_site(failure: Failure) -> str:
    module = f"in `{failure.module}`, " if failure.module else ""
    values = f", where {'; '.join(failure.values)}" if failure.values else ""
    return f"It is raised {module}at {failure.place}{values}"


def _with_unknown_cause(
    finding: Finding, failure: Failure, tried: Counter[str], shipped: Evidence | None
) -> Finding:
    """Reword a finding whose cause was not found: say where it was raised and what was tried."""
    said = [
        finding.message.rstrip("."),
        *([_describe_raise_site(failure)] if failure.place else []),
    ]
    if finding.fix != RULES[finding.rule].fix:  # the error's own text names a cause
        return _updated(finding, message=". ".join(said))
    count = tried.total() + bool(shipped)
    kinds = [*(["the release"] if shipped else []), *tried]
    changes = (
        f" by changing {' or '.join(kinds)}, in {count} {'try' if count == 1 else 'tries'}"
        if count
        else ""
    )
    said.append(f"No cause was settled{changes}")
    look = "Look at that line of the runtime, or report it there" if failure.place else "Report it"
    fix = f"{look} with this message."
    return _updated(finding, message=". ".join(said), fix=fix)
