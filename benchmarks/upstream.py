"""Upstream's own mended faults: do we name each cause, with no wrong one and no false alarm?

`python -m benchmarks.upstream 2` scores the second batch alone, and prints what we said.
"""

import re
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from benchmarks.reports import checked, said_by
from fixtures.findings import notable
from fixtures.isolated import each_apart
from fixtures.upstream import batches, not_rebuilt
from validate_model import UsageError


def _build(name, root):
    report = next(report for batch in batches() for report, _ in batch if report.name == name)
    (folder := root / name / report.folder_name).mkdir(parents=True)
    report.build(folder)
    return folder


def _scored(case, folder):
    """Whether the cause is named, whether a wrong one is, and whether the mended release fails."""
    report, mended_in = case
    mended = replace(report, runtime=f"{report.runtime.partition('@')[0]}@{mended_in}")
    try:
        faulty, healthy = checked(report, folder), checked(mended, folder)
    except UsageError as refusal:
        return False, False, "", refusal
    # What the mended release is told too is about something else.
    usual = {(finding.rule, finding.subject) for finding in notable(healthy)}
    own = tuple(f for f in faulty.findings if (f.rule, f.subject) not in usual)
    failing = {use.name for use in healthy.uses if use.status in ("crashes", "wrong")}
    uses = tuple(use for use in faulty.uses if use.name not in failing)
    said = said_by(faulty.model_copy(update={"findings": own, "uses": uses}))
    is_wrong = any(f.blame in ("repo", "data") and f.severity != "info" for f in own)
    alarm = said_by(healthy) if healthy.verdict == "fail" else ""
    return (
        bool(re.search(report.cause, said, re.IGNORECASE)),
        is_wrong,
        alarm,
        said or faulty.obstacles,
    )


def score(root, numbers=(), *, verbose=False):
    print(f"\nUpstream's mended faults; {len(not_rebuilt())} more could not be rebuilt")
    for number, batch in enumerate(batches(), 1):
        if numbers and number not in numbers:
            continue
        folders = each_apart(_build, [(report.name, root) for report, _ in batch], 300)
        with ThreadPoolExecutor(2) as threads:
            rows = list(threads.map(_scored, batch, folders))
        for (report, _), (is_named, is_wrong, alarm, said) in zip(batch, rows, strict=True):
            if verbose or is_wrong or alarm or not is_named:
                marks = ["named" if is_named else "NOT NAMED", "WRONG CAUSE" * is_wrong]
                print(f"  {report.name}: {' '.join(marks)} {str(said)[:600]}")
                print(f"    FALSE ALARM: {alarm[:400]}" if alarm else "", end="\n" * bool(alarm))
        named, wrong, alarms = (sum(bool(row[n]) for row in rows) for n in range(3))
        figures = f"{named} of {len(rows)} named, {wrong} wrong, {alarms} false alarms"
        yield f"batch {number}: {figures}", named >= 0.75 * len(rows) and not wrong + alarms


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for goal, _ in score(Path(scratch), list(map(int, sys.argv[1:])), verbose=True):
            print(goal, flush=True)
