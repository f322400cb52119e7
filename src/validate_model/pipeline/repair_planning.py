"""Plan a repair: apply the findings' edits to an unwritten copy of the repo, and recheck it."""

import itertools
from dataclasses import replace
from pathlib import Path

from validate_model.analysis.diagnosis.causes import LoadResult
from validate_model.analysis.repo.adapter_layouts import AdapterBase, AdapterTrial
from validate_model.analysis.repo.weight_files import WeightFile, WeightFiles
from validate_model.loaders.targets import Target
from validate_model.pipeline.session import Session
from validate_model.repairs import copying
from validate_model.repairs.peft_conversion import converted
from validate_model.repairs.pending_repo import PendingRepo
from validate_model.rules.judging import errors_in, judge
from validate_model.runtimes.registry import Selection
from validate_model.schema.edits import ConvertPeft, Edit, SetKeys, SmallEdit
from validate_model.schema.errors import CannotCheck
from validate_model.schema.evidence import Evidence
from validate_model.schema.request import (
    ForRepair,
    Request,
)
from validate_model.schema.results import AppliedRepair, Finding, Stage
from validate_model.schema.secrets import safe_to_report
from validate_model.schema.snapshot import PEFT_ADAPTER, holds_adapter

_MAX_REPAIR_ROUNDS = 8


def plan_repair(
    session: Session, target: Target, request: Request, *, in_place: bool, keep: str | None = None
) -> tuple[PendingRepo, tuple[AppliedRepair, ...]]:
    """Apply the proposed edits to a pending repo and recheck, until no finding proposes one.

    ``keep`` names a JSON file whose keys must not be changed.
    """
    request = request.plus(ForRepair())

    def examine(pending: PendingRepo) -> Evidence:
        is_adapter = holds_adapter(pending.snapshot.sizes)
        with session.nested() as own:
            return own.examine(
                replace(target, snapshot=pending.snapshot, is_adapter=is_adapter), request
            )

    pending = PendingRepo(target.snapshot, {}, ()) if in_place else PendingRepo.of(target)
    evidence, done, tried = examine(pending), list[AppliedRepair](), set[tuple[str, str]]()
    for _ in range(_MAX_REPAIR_ROUNDS):
        proposed = [
            (finding, edit)
            for finding, edit in _proposed_edits(evidence, in_place)
            if (finding.rule, finding.message) not in tried
            and not (isinstance(edit, SetKeys) and edit.file == keep)
        ]
        if not proposed:
            break
        after, changes = _apply_edits(pending, evidence, proposed)
        later = examine(after)
        if isinstance(proposed[0][1], ConvertPeft):
            _require_untied_head_support(_first_executed_run(later))
        standing = {(finding.rule, finding.message) for finding, _ in judge(later)}
        # An edit is kept only if its finding is gone on rechecking. Otherwise the round is repeated
        # without that edit.
        if unproven := {(f.rule, f.message) for f, _ in proposed} & standing:
            tried |= unproven
        else:
            pending, evidence, done = after, later, done + changes
    return pending, tuple(dict.fromkeys(done))


def _require_untied_head_support(merge: Evidence) -> None:
    """Raise ``CannotCheck`` if the merged model has an untied head that the runtime rejects."""
    load = merge.get(LoadResult)
    if load and load.stated.config.get("tie_word_embeddings") is False:
        strays = (m.name for m in load.attempt.mismatches if m.kind == "unexpected")
        if any(name.endswith("lm_head.weight") for name in (*strays, *load.attempt.unused)):
            raise CannotCheck(
                "the adapter trains the head apart from the embedding, and for this architecture "
                f"{merge.runtime} has only a tied head; train with `ensure_weight_tying`"
            )


def _first_executed_run(evidence: Evidence) -> Evidence:
    runtimes = evidence[Selection].runtimes
    return evidence.about(next((r for r in runtimes if r.is_executed), runtimes[0]).label)


def _proposed_edits(evidence: Evidence, in_place: bool) -> list[tuple[Finding, Edit]]:
    """List the edits that the findings propose.

    Two runtimes may need different weight layouts, so only the first runtime's weight edits count.
    """
    first = (None, _first_executed_run(evidence).runtime)
    found = [
        (finding, edit)
        for finding, edits in judge(evidence)
        for edit in edits
        if isinstance(edit, SmallEdit) or (not in_place and finding.runtime in first)
    ]
    return [pair for pair in found if isinstance(pair[1], ConvertPeft)][:1] or found


def _apply_edits(
    pending: PendingRepo, evidence: Evidence, proposed: list[tuple[Finding, Edit]]
) -> tuple[PendingRepo, list[AppliedRepair]]:
    run, changes = _first_executed_run(evidence), []
    files = run.get(WeightFiles) or WeightFiles()
    shards = [name for name in files.names if name not in files.modules]
    for finding, edit in proposed:
        if isinstance(edit, ConvertPeft):
            pending, change = _convert_peft_adapter(pending, run)
        else:
            pending, change = pending.edited(edit, shards), str(edit)
        changes.append(AppliedRepair(rule=finding.rule, change=safe_to_report(change)))
    return pending, changes


def _convert_peft_adapter(pending: PendingRepo, run: Evidence) -> tuple[PendingRepo, str]:
    base, trial = run.get(AdapterBase), run.get(AdapterTrial)
    if base is None or PEFT_ADAPTER not in pending.snapshot.headers:
        missed = (stage.reason for stage in run.all(Stage) if stage.missed and base is None)
        raise CannotCheck(
            next(missed, None) or f"it has no `{PEFT_ADAPTER}`; pickles are never opened"
        )
    own = Evidence().plus(*run.all(WeightFile), *run.all(AdapterTrial))
    if faults := errors_in(own):
        raise CannotCheck(faults[0].message)
    return converted(
        pending, base.evidence.about(run.runtime), trial.facts.modules if trial else ()
    )


def written(session: Session, pending: PendingRepo, folder: Path) -> None:
    """Download the source files of a pending repo, and write the repaired repo to a folder."""
    copying.require_room(pending, folder)
    for _, group in itertools.groupby(pending.read, lambda file: id(file.target)):
        if absent := [file for file in group if not file.path.exists()]:
            origin = absent[0].target
            remote = replace(origin, snapshot=replace(origin.snapshot, folder=None))
            session.on_disk(remote, [file.name for file in absent])
    copying.write(pending, folder, session.progress)
