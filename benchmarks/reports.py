"""Public bug reports: do we name each cause, explain each message, and raise no false alarm?"""

import re
from pathlib import Path
from typing import NamedTuple

from fixtures.findings import notable
from fixtures.isolated import each_apart
from fixtures.reports import Report, all_reports, labelled, report_named
from validate_model import UsageError, dry_run, validate
from validate_model.api.explain import explain


class Scored(NamedTuple):
    report: Report
    # What really happens with the faulty repo, and with the healthy one if there is one.
    outcomes: list
    said: str
    is_named: bool
    # None where the fault is silent, and so has no message.
    explanation: str | None
    alarm: str


def _labels(name, root):
    return list(labelled(report_named(name), root))


def checked(report, folder):
    if not report.command:
        return validate(folder, **{"runtimes": report.runtime} | _filled(report.options, folder))
    words = [word.replace("{folder}", str(folder)) for word in report.command]
    return dry_run(words, **{"runtimes": report.runtime} | _filled(report.options, folder))


def _filled(options, folder):
    return {
        k: v.replace("{folder}", str(folder)) if isinstance(v, str) else v
        for k, v in options.items()
    }


def said_by(result):
    """The findings, and the uses that fail, without the advice."""
    findings = (f"{f.rule}: {f.message} [{f.subject}]" for f in notable(result))
    failing = (use for use in result.uses if use.status not in ("works", "absent", "unchecked"))
    return "; ".join([*findings, *(f"{use.name}: {use.reason}" for use in failing)])


def scored(report, labels):
    (folder, _, traceback), *sound = labels
    try:
        said = said_by(checked(report, folder))
        alarms = [checked(report, folder) for folder, outcome, _ in sound if outcome == "fine"]
    except UsageError:
        said, alarms = "", []
    try:
        explanation = explain(traceback) if traceback else None
    except UsageError:
        explanation = ""
    alarm = "; ".join(said_by(result) for result in alarms if result.verdict == "fail")
    is_named = bool(re.search(report.cause, said, re.IGNORECASE))
    return Scored(report, [outcome for _, outcome, _ in labels], said, is_named, explanation, alarm)


def score(root):
    reports = all_reports()
    labels = each_apart(_labels, [(report.name, Path(root)) for report in reports], 300)
    results = list(map(scored, reports, labels))
    messages = [result.explanation for result in results if result.explanation is not None]
    missed = [result.report.name for result in results if not result.is_named]
    alarms = [result.report.name for result in results if result.alarm]
    named, explained = len(results) - len(missed), sum(map(bool, messages))
    print(f"\nPublic reports\n  not named: {', '.join(missed)}")
    return [
        (f"causes named: {named} of {len(results)}", named >= 0.8 * len(results)),
        (f"messages explained: {explained} of {len(messages)}", explained >= 0.8 * len(messages)),
        (f"false alarms: {alarms}", not alarms),
    ]
