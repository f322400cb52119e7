"""``--fix`` and ``--diff``: the repairs that are certain, in place or into a copy."""

import difflib
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from validate_model.api.option_values import make_options
from validate_model.api.validation import Name, check, for_a_copy_of
from validate_model.loaders.opening import open_target
from validate_model.loaders.targets import Target, locate
from validate_model.pipeline import mending
from validate_model.pipeline.run import checked, new_session
from validate_model.repairs import copying
from validate_model.repairs.draft import Draft
from validate_model.repairs.in_place import Repair
from validate_model.reports.wording import printable
from validate_model.rules.maths import REFERENCE_DIVERGES
from validate_model.rules.misreads import DEFAULT_DIFFERS, KEY_IGNORED, ROPE_MISREAD
from validate_model.schema.errors import CannotCheck, UsageError
from validate_model.schema.options import Access, Depth, Judging, Options, Progress, Running
from validate_model.schema.phrasing import listed
from validate_model.schema.progress import named
from validate_model.schema.results import Mended, Result, unchecked
from validate_model.schema.secrets import redacted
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
    name, settings, told = os.fspath(target), make_options(**options), progress or (lambda _: None)
    place = None if into is None else os.fspath(into)
    try:
        proposal = propose(name, place, settings, told)
        proposal.carry_out(told)
    except CannotCheck as obstacle:
        return unchecked(name, f"not repaired: {obstacle}")
    if place:
        settings = for_a_copy_of(name, settings)
    return check(place or name, settings, told).model_copy(update={"repairs": proposal.done})


@dataclass(frozen=True)
class Proposal:
    """A repair that has been worked out.

    Nothing is written until it is carried out. Without a ``folder``, that is in place.
    """

    source: Target
    draft: Draft
    done: tuple[Mended, ...]
    folder: Path | None
    options: Options

    @property
    def small_files(self) -> list[Repair]:
        location, before = self.source.location, self.source.snapshot.contents
        if holds_adapter(self.source.snapshot.sizes) != holds_adapter(self.draft.snapshot.sizes):
            return []  # a merged model's files are its base's
        home = self.folder or Path(str(location))
        return [
            Repair(home if home.is_file() else home / name, before.get(name), data)
            for name, data in self.draft.snapshot.contents.items()
            if data != before.get(name)
        ]

    @property
    def left_out(self) -> list[str]:
        """Files that a copy does without, though no finding is about them."""
        if self.folder is None:
            return []
        # A model's weight files may get other names, which its findings tell of.
        kept = {*Draft.of(self.source).snapshot.sizes}
        if self.source.is_adapter:
            kept = {*self.draft.snapshot.sizes, ADAPTER_CONFIG, PEFT_ADAPTER}
        names = self.source.snapshot.sizes
        return [name for name in names if name not in kept and not name.startswith(".cache/")]

    def diff(self) -> str:
        lines = [f"{mended.rule}: {mended.change}" for mended in self.done]
        for change in self.small_files:
            if self.folder is None or change.path.name != INDEX:  # it has a line for each tensor
                old, new = (
                    (data or b"").decode(errors="replace").splitlines()
                    for data in (change.before, change.after)
                )
                name = str(change.path)
                lines += difflib.unified_diff(old, new, name, name, lineterm="")
        return "".join(printable(redacted(line).expandtabs()) + "\n" for line in lines)

    def carry_out(self, progress: Progress) -> None:
        if self.folder is None:
            for change in self.small_files:
                change.apply()
            return
        progress = named(progress, self.source.snapshot.name)
        if self.left_out:
            progress(f"note: the copy goes without {listed(self.left_out)}")
        with new_session(self.options, progress) as session:
            mending.written(session, self.draft, self.folder)


def propose(target: str, into: str | None, options: Options, progress: Progress) -> Proposal:
    """Work out a repair, and write nothing."""
    location, progress = locate(target), named(progress, target)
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
    light = replace(
        options.only(Running, Access, Judging),
        depth=depth,
        need=tuple(use for use in options.need if use == "tools"),  # a stop id may mend it
    )
    with new_session(light, progress) as session:
        folder = copying.destination(into, [location]) if into else None
        source = open_target(target, light, progress)
        if folder and not source.snapshot.headers:
            raise CannotCheck("it has no safetensors weights, and pickles are never opened")
        closed = [name for name in source.snapshot.unreadable if name.endswith("/")]
        if folder and closed:
            raise CannotCheck(f"the folder `{closed[0]}` cannot be read, so a copy would lack it")
        in_place = folder is None
        draft, done = mending.mend(session, source, light, in_place=in_place)
        edited = draft.snapshot.contents.get(CONFIG) != source.snapshot.contents.get(CONFIG)
        gated = options.reference and edited and not source.is_adapter
        if gated and not _twin_agrees(replace(source, snapshot=draft.snapshot), light, progress):
            progress(f"note: {CONFIG} is left as it is: with the edits, its twin still diverges")
            draft, done = mending.mend(session, source, light, in_place=in_place, keep=CONFIG)
    if into:
        copying.destination(into, [file.target.location for file in draft.read])
    return Proposal(source, draft, done, folder, light)


def _twin_agrees(target: Target, options: Options, progress: Progress) -> bool:
    result = checked(target, replace(options, reference=True), progress)
    if missed := [s.reason for s in result.stages if s.name == "reference" and s.missed]:
        raise CannotCheck(f"the edits cannot be compared with transformers: {missed[0]}")
    errors = {finding.rule for finding in result.findings if finding.severity == "error"}
    maths = (REFERENCE_DIVERGES, ROPE_MISREAD, KEY_IGNORED, DEFAULT_DIFFERS)
    return errors.isdisjoint(rule.name for rule in maths)
