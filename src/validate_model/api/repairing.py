"""``--diff`` and ``--fix``: the repairs that are certain, for a local folder."""

import difflib
from dataclasses import replace
from pathlib import Path

from validate_model.loaders.targets import Target, locate
from validate_model.pipeline.run import examined
from validate_model.repairs.in_place import Repair
from validate_model.repairs.small_files import edited_files
from validate_model.reports.wording import printable
from validate_model.rules.judging import errors_in, judge
from validate_model.rules.maths import REFERENCE_DIVERGES
from validate_model.rules.misreads import DEFAULT_DIFFERS, KEY_IGNORED, ROPE_MISREAD
from validate_model.schema.edits import SetKeys
from validate_model.schema.errors import CannotCheck, UsageError
from validate_model.schema.options import Depth, Options, Progress
from validate_model.schema.results import Stage
from validate_model.schema.secrets import redacted
from validate_model.schema.snapshot import CONFIG


def plan(target: str, options: Options, progress: Progress) -> list[Repair]:
    location = locate(target)
    if not isinstance(location, Path):
        raise UsageError(f"--fix and --diff need a local folder; download {target} first")
    depth: Depth = "headers" if location.is_dir() and options.depth != "config" else "config"
    light = replace(
        replace(options.without_trials(), reference=options.reference),
        depth=depth,
        against=None,
        adapter=None,
        pre_publish=False,
        oldest=False,
    )
    with examined(target, replace(light, reference=False), progress) as evidence:
        opened = evidence[Target]
    edits = [e for f, edits in judge(evidence) if f.rule not in options.ignore for e in edits]
    after = edited_files(opened.snapshot, edits) if opened.location == location else {}
    if options.reference and CONFIG in after and not _twin_agrees(opened, after, light, progress):
        progress(f"note: {CONFIG} is left as it is: with the edits, its twin still diverges")
        after = edited_files(opened.snapshot, [e for e in edits if not isinstance(e, SetKeys)])
    return [
        Repair(
            location / name if location.is_dir() else location, opened.snapshot.contents[name], data
        )
        for name, data in after.items()
    ]


def _twin_agrees(
    target: Target, files: dict[str, bytes], options: Options, progress: Progress
) -> bool:
    snapshot = replace(target.snapshot, contents=target.snapshot.contents | files)
    with examined(replace(target, snapshot=snapshot), options, progress) as evidence:
        stages = evidence.of_any_runtime(Stage)
    if missed := [s.reason for s in stages if s.name == "reference" and s.missed]:
        raise CannotCheck(f"the edits cannot be compared with transformers: {missed[0]}")
    maths = (REFERENCE_DIVERGES, ROPE_MISREAD, KEY_IGNORED, DEFAULT_DIFFERS)
    return {finding.rule for finding in errors_in(evidence)}.isdisjoint(rule.name for rule in maths)


def diff(repair: Repair) -> str:
    old, new = (
        data.decode(errors="replace").splitlines() for data in (repair.before, repair.after)
    )
    lines = difflib.unified_diff(old, new, str(repair.path), str(repair.path), lineterm="")
    return "".join(printable(redacted(line).expandtabs()) + "\n" for line in lines)
