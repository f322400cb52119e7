"""``--fix`` and ``--diff``: plan the safe repairs, and apply them in place or to a copy."""

import difflib
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from validate_model.api.checking import check, request_for_repaired_copy
from validate_model.api.option_values import make_options
from validate_model.api.validation import Name
from validate_model.loaders.opening import open_target
from validate_model.loaders.targets import Target, locate
from validate_model.pipeline import repair_planning
from validate_model.pipeline.run import new_session, run_check
from validate_model.repairs import copying
from validate_model.repairs.in_place import Repair
from validate_model.repairs.pending_repo import PendingRepo
from validate_model.reports.wording import printable
from validate_model.rules.maths import REFERENCE_DIVERGES
from validate_model.rules.misreads import DEFAULT_DIFFERS, KEY_IGNORED, ROPE_MISREAD
from validate_model.schema.errors import CannotCheck, UsageError
from validate_model.schema.options import Access, Depth, Judging, Progress, Running
from validate_model.schema.phrasing import quote_names
from validate_model.schema.progress import cancellable, with_model_name
from validate_model.schema.request import (
    Request,
)
from validate_model.schema.results import AppliedRepair, Result, incomplete_result
from validate_model.schema.secrets import redact
from validate_model.schema.snapshot import (
    ADAPTER_CONFIG,
    CONFIG,
    INDEX,
    PEFT_ADAPTER,
    holds_adapter,
)


def repair(
    target: Name,
    *,
    into: Name | None = None,
    progress: Callable[[str], None] | None = None,
    **options: Any,
) -> Result:
    """Repair a local folder's small files, or write any target's repaired copy ``into`` one.

    Returns the result of checking what was repaired, with the changes in ``repairs``. ``options``
    are those of ``validate``. Raises ``UsageError``, having written nothing, for a bad ``into``.
    """
    name, request = os.fspath(target), Request(make_options(**options))
    place = None if into is None else os.fspath(into)
    with cancellable(progress) as report_progress:
        try:
            proposal = propose(name, place, request, report_progress)
            proposal.carry_out(report_progress)
        except CannotCheck as obstacle:
            return incomplete_result(name, CannotCheck(f"not repaired: {obstacle}", obstacle.code))
        if place:
            request = request_for_repaired_copy(name, request)
        result = check(place or name, request, report_progress)
    return result.model_copy(update={"repairs": proposal.done})


@dataclass(frozen=True)
class Proposal:
    """A planned repair. Nothing is written until ``carry_out`` is called.

    If ``folder`` is None, the repair is made in place.
    """

    source: Target
    pending: PendingRepo
    done: tuple[AppliedRepair, ...]
    folder: Path | None
    request: Request

    @property
    def small_files(self) -> list[Repair]:
        location, before = self.source.location, self.source.snapshot.contents
        if holds_adapter(self.source.snapshot.sizes) != holds_adapter(self.pending.snapshot.sizes):
            return []  # a merged model's files come from its base model
        home = self.folder or Path(str(location))
        return [
            Repair(home if home.is_file() else home / name, before.get(name), data)
            for name, data in self.pending.snapshot.contents.items()
            if data != before.get(name)
        ]

    @property
    def left_out(self) -> list[str]:
        """The source's files that the repaired copy omits, although no finding mentions them."""
        if self.folder is None:
            return []
        # A model's weight files may be renamed, but a finding reports that, so they count as kept.
        kept = {*PendingRepo.of(self.source).snapshot.sizes}
        if self.source.is_adapter:
            kept = {*self.pending.snapshot.sizes, ADAPTER_CONFIG, PEFT_ADAPTER}
        names = self.source.snapshot.sizes
        return [name for name in names if name not in kept and not name.startswith(".cache/")]

    def diff(self) -> str:
        """List the changes, with a unified diff of each small file."""
        lines = [f"{fixed.rule}: {fixed.change}" for fixed in self.done]
        for change in self.small_files:
            if self.folder is None or change.path.name != INDEX:  # the index has a line per tensor
                old, new = (
                    (data or b"").decode(errors="replace").splitlines()
                    for data in (change.before, change.after)
                )
                name = str(change.path)
                lines += difflib.unified_diff(old, new, name, name, lineterm="")
        return "".join(printable(redact(line).expandtabs()) + "\n" for line in lines)

    def carry_out(self, progress: Progress) -> None:
        """Write the repair: in place, or as a copy in ``folder``."""
        if self.folder is None:
            for change in self.small_files:
                change.apply()
            return
        progress = with_model_name(progress, self.source.snapshot.name)
        if self.left_out:
            progress(f"note: the copy goes without {quote_names(self.left_out)}")
        with new_session(self.request, progress) as session:
            repair_planning.written(session, self.pending, self.folder)


def propose(target: str, into: str | None, request: Request, progress: Progress) -> Proposal:
    """Work out a repair, and write nothing."""
    location, progress = locate(target), with_model_name(progress, target)
    options = request.options
    is_file = isinstance(location, Path) and not location.is_dir()
    if into is None and not isinstance(location, Path):
        raise UsageError(f"{target} is no local folder; add `--into DIR` for a repaired copy")
    if into is not None and (not into or is_file or options.depth == "config"):
        raise UsageError(
            "--into takes a folder's name, and needs a whole model: no single file, and no "
            "--depth config"
        )
    if into is not None and options.adapter and not options.against:
        raise UsageError("to convert an adapter, name it as the target, and its model with --base")
    depth: Depth = "config" if is_file or options.depth == "config" else "headers"
    for_headers = replace(
        options.only(Running, Access, Judging),
        depth=depth,
        need=tuple(use for use in options.need if use == "tools"),  # a stop id may fix it
    )
    light = replace(request, options=for_headers)
    with new_session(light, progress) as session:
        folder = copying.destination(into, [location]) if into else None
        source = open_target(target, light, progress)
        if folder and not source.snapshot.headers:
            raise CannotCheck("it has no safetensors weights, and pickles are never opened")
        closed = [name for name in source.snapshot.unreadable if name.endswith("/")]
        if folder and closed:
            raise CannotCheck(f"the folder `{closed[0]}` cannot be read, so a copy would lack it")
        in_place = folder is None
        pending, done = repair_planning.plan_repair(session, source, light, in_place=in_place)
        edited = pending.snapshot.contents.get(CONFIG) != source.snapshot.contents.get(CONFIG)
        gated = options.reference and edited and not source.is_adapter
        if gated and not _twin_agrees(replace(source, snapshot=pending.snapshot), light, progress):
            progress(
                f"note: {CONFIG} is left as it is: with the edits, a tiny copy of the model still "
                "differs from transformers"
            )
            pending, done = repair_planning.plan_repair(
                session, source, light, in_place=in_place, keep=CONFIG
            )
    if into:
        copying.destination(into, [file.target.location for file in pending.read])
    return Proposal(source, pending, done, folder, light)


def _twin_agrees(target: Target, request: Request, progress: Progress) -> bool:
    """Whether a tiny copy of the edited model matches transformers."""
    result = run_check(target, request.with_options(reference=True), progress)
    if missed := [s.reason for s in result.stages if s.name == "reference" and s.missed]:
        raise CannotCheck(f"the edits cannot be compared with transformers: {missed[0]}")
    errors = {finding.rule for finding in result.findings if finding.severity == "error"}
    maths = (REFERENCE_DIVERGES, ROPE_MISREAD, KEY_IGNORED, DEFAULT_DIFFERS)
    return errors.isdisjoint(rule.name for rule in maths)
