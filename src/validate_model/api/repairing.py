"""``--diff`` and ``--fix``: the repairs that are certain, for a local folder."""

import difflib
from dataclasses import replace
from pathlib import Path

from validate_model.loaders.targets import Target, locate
from validate_model.pipeline.run import examined
from validate_model.repairs.in_place import Repair
from validate_model.repairs.small_files import edited_files
from validate_model.reports.wording import printable
from validate_model.rules.judging import judge
from validate_model.schema.errors import UsageError
from validate_model.schema.options import Depth, Options, Progress
from validate_model.schema.secrets import redacted


def plan(target: str, options: Options, progress: Progress) -> list[Repair]:
    location = locate(target)
    if not isinstance(location, Path):
        raise UsageError(f"--fix and --diff need a local folder; download {target} first")
    depth: Depth = "headers" if location.is_dir() and options.depth != "config" else "config"
    light = replace(
        options, depth=depth, against=None, adapter=None, pre_publish=False, oldest=False
    )
    with examined(target, light, progress) as evidence:
        opened = evidence[Target]
    edits = [e for f, edits in judge(evidence) if f.rule not in options.ignore for e in edits]
    after = edited_files(opened.snapshot, edits) if opened.location == location else {}
    return [
        Repair(
            location / name if location.is_dir() else location, opened.snapshot.contents[name], data
        )
        for name, data in after.items()
    ]


def diff(repair: Repair) -> str:
    old, new = (
        data.decode(errors="replace").splitlines() for data in (repair.before, repair.after)
    )
    lines = difflib.unified_diff(old, new, str(repair.path), str(repair.path), lineterm="")
    return "".join(printable(redacted(line).expandtabs()) + "\n" for line in lines)
