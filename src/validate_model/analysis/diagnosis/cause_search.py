"""Find why a load fails, by trying candidate edits in a lazy load and keeping those that help."""

import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace

from validate_model.analysis.diagnosis.candidates import candidates
from validate_model.analysis.diagnosis.causes import Candidate, Cause, Diagnosis
from validate_model.schema import limits
from validate_model.schema.errors import CannotCheck
from validate_model.schema.problems import with_changes
from validate_model.schema.recipes import tensors_after
from validate_model.worker.protocol import Job, LazyLoad, Meaning

Trial = Callable[[Job], LazyLoad]
_MAX_CAUSES = 12


def diagnose(
    trial: Trial, job: Job, attempt: LazyLoad, meaning: Meaning | None, kinds: Collection[str] = ()
) -> Diagnosis:
    """Find the causes of a failed load, by trying edits until it loads or none helps."""
    causes: list[Cause] = []
    deadline = time.monotonic() + limits.SEARCH_SECONDS
    while not attempt.clean and len(causes) < _MAX_CAUSES:
        guesses = (c for c in candidates(job, attempt, meaning) if c.kind in kinds or not kinds)
        cause = _best_cause(trial, job, attempt, guesses, deadline)
        if cause is None:
            break
        causes.append(cause)
        job, attempt = apply_candidate(job, cause.candidate), cause.after
    return Diagnosis(_merged(causes), job, attempt)


def apply_candidate(job: Job, candidate: Candidate) -> Job:
    """Return the job with a candidate's edit made to its config and its tensors."""
    tensors = (
        tensors_after(candidate.recipes, job.tensors or {}) if candidate.recipes else job.tensors
    )
    return replace(job, config=with_changes(job.config, candidate.changes), tensors=tensors)


def _best_cause(
    trial: Trial, job: Job, before: LazyLoad, guesses: Iterable[Candidate], deadline: float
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
            after = trial(apply_candidate(job, candidate))
        except CannotCheck:
            continue
        if not _improves(candidate, before, after):
            continue
        cause = Cause(candidate, job.config, before, after)
        if after.clean or (candidate.directed and not before.mismatches):
            return cause
        if best is None or _failure_rank(after) < _failure_rank(best.after):
            best = cause
    return best


def _faults(attempt: LazyLoad) -> set[tuple[str, int]]:
    """List the mismatches as (tensor, axis) pairs, since two wrong keys can affect one tensor."""
    faults = set()
    for m in attempt.mismatches:
        axes = [i for i, (a, b) in enumerate(zip(m.expected, m.found, strict=False)) if a != b]
        faults |= {(m.name, axis) for axis in axes or [-1]}
    return faults


def _failure_rank(attempt: LazyLoad) -> tuple[int, int]:
    """Score how badly a load failed, by phase and then by mismatches; lower is better."""
    phase = attempt.failure.phase if attempt.failure else None
    stopped = {None: 0, "trace": 0, "convert": 1}.get(phase, 2)
    return stopped, 2 * len(_faults(attempt)) + (phase == "trace")


def _improves(candidate: Candidate, before: LazyLoad, after: LazyLoad) -> bool:
    if after.clean:
        return True
    if before.mismatches:
        if _failure_rank(after) >= _failure_rank(before):
            return False
        # A correct renaming may uncover other mismatches, but a correct config value never adds
        # one.
        if candidate.recipes:
            return 4 * len(after.mismatches) < len(before.mismatches)
        if candidate.kind == "quantization":
            return True
        return _faults(after) < _faults(before) or _only_reshaped(before, after)
    if candidate.directed:
        return (
            after.failure != before.failure and _failure_rank(after)[0] <= _failure_rank(before)[0]
        )
    return False


def _only_reshaped(before: LazyLoad, after: LazyLoad) -> bool:
    """Whether every mismatch after an edit is a shape mismatch that was already seen before it."""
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
            # A later size fix is merged too, since transformers' default for an absent size may not
            # fit the weights.
            if cause.candidate.kind == "missing-key" or len(changes) == len(last.candidate.changes):
                # A value inferred from the weights, replacing transformers' default, counts as a
                # guess.
                corrected = () if cause.candidate.kind == "missing-key" else cause.candidate.changes
                guessed = (*last.candidate.guessed, *cause.candidate.guessed, *corrected)
                candidate = replace(last.candidate, changes=changes, guessed=guessed)
                merged[-1] = replace(last, candidate=candidate, after=cause.after)
                continue
        merged.append(cause)
    return tuple(merged)
