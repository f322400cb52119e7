"""Name the cause: try candidate edits in the lazy model, and keep those that mend something."""

import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace

from validate_model.analysis.diagnosis.candidates import candidates
from validate_model.analysis.diagnosis.causes import Candidate, Cause, Diagnosis
from validate_model.schema import limits
from validate_model.schema.errors import CannotCheck
from validate_model.schema.problems import changed
from validate_model.schema.recipes import made_with
from validate_model.worker.protocol import Attempt, Job, Meaning

Trial = Callable[[Job], Attempt]
_MOST_CAUSES = 12


def diagnose(
    trial: Trial, job: Job, attempt: Attempt, meaning: Meaning | None, kinds: Collection[str] = ()
) -> Diagnosis:
    """Find the causes of a failed load, by trying edits until it loads or none helps."""
    causes: list[Cause] = []
    deadline = time.monotonic() + limits.SEARCH_SECONDS
    while not attempt.clean and len(causes) < _MOST_CAUSES:
        guesses = (c for c in candidates(job, attempt, meaning) if c.kind in kinds or not kinds)
        cause = _best_cause(trial, job, attempt, guesses, deadline)
        if cause is None:
            break
        causes.append(cause)
        job, attempt = applied(job, cause.candidate), cause.after
    return Diagnosis(_merged(causes), job, attempt)


def applied(job: Job, candidate: Candidate) -> Job:
    tensors = made_with(candidate.recipes, job.tensors or {}) if candidate.recipes else job.tensors
    return replace(job, config=changed(job.config, candidate.changes), tensors=tensors)


def _best_cause(
    trial: Trial, job: Job, before: Attempt, guesses: Iterable[Candidate], deadline: float
) -> Cause | None:
    best = None
    tried: set[str] = set()
    for candidate in guesses:
        identity = repr(
            (
                candidate.changes,
                candidate.rename,
                candidate.names,
                len(candidate.recipes),
                next(iter(candidate.recipes.values()), None),
            )
        )
        if identity in tried:
            continue
        if tried and time.monotonic() > deadline:
            break
        tried.add(identity)
        try:
            after = trial(applied(job, candidate))
        except CannotCheck:
            continue
        if not _mends(candidate, before, after):
            continue
        cause = Cause(candidate, job.config, before, after)
        if after.clean or (candidate.directed and not before.mismatches):
            return cause
        if best is None or _badness(after) < _badness(best.after):
            best = cause
    return best


def _faults(attempt: Attempt) -> set[tuple[str, int]]:
    """List the wrong tensors, each wrong axis apart, since two keys can spoil one tensor."""
    faults = set()
    for m in attempt.mismatches:
        axes = [i for i, (a, b) in enumerate(zip(m.expected, m.found, strict=False)) if a != b]
        faults |= {(m.name, axis) for axis in axes or [-1]}
    return faults


def _badness(attempt: Attempt) -> tuple[int, int]:
    phase = attempt.failure.phase if attempt.failure else None
    stopped = {None: 0, "trace": 0, "convert": 1}.get(phase, 2)
    return stopped, 2 * len(_faults(attempt)) + (phase == "trace")


def _mends(candidate: Candidate, before: Attempt, after: Attempt) -> bool:
    if after.clean:
        return True
    if before.mismatches:
        if _badness(after) >= _badness(before):
            return False
        # Right names may uncover other faults, but a right value never adds one.
        if candidate.recipes:
            return 4 * len(after.mismatches) < len(before.mismatches)
        if candidate.kind == "quantization":
            return True
        return _faults(after) < _faults(before) or _only_reshaped(before, after)
    if candidate.directed:
        return after.failure != before.failure and _badness(after)[0] <= _badness(before)[0]
    return False


def _only_reshaped(before: Attempt, after: Attempt) -> bool:
    """Whether the mismatches that an edit adds only repeat shapes that were wrong already."""
    known = {(m.expected, m.found) for m in before.mismatches if m.kind == "shape"}
    return (
        bool(known)
        and all((m.expected, m.found) in known for m in after.mismatches)
        and any(m.kind != "shape" for m in before.mismatches)
    )


def _merged(causes: list[Cause]) -> tuple[Cause, ...]:
    """Merge into one cause the missing keys that the runtime asked for one after another."""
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
    return tuple(merged)
