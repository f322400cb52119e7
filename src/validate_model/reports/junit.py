"""JUnit XML: one test case per target and runtime."""

from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from validate_model.reports.wording import printable, stage_lines, visible
from validate_model.schema.results import Result

_OUTCOMES = {"fail": "failure", "incomplete": "error"}


def render(results: Sequence[Result], *, verbose: bool = False) -> str:
    """Write the results as a JUnit test suite."""
    root = Element("testsuites")
    suite = SubElement(root, "testsuite", name="validate-model")
    for result in results:
        _add_cases(suite, result, verbose)
    counts = {
        "tests": len(suite),
        "failures": len(suite.findall("*/failure")),
        "errors": len(suite.findall("*/error")),
    }
    for element in (root, suite):
        element.attrib |= {name: str(count) for name, count in counts.items()}
    indent(root)
    return (
        f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, encoding="us-ascii").decode()}\n'
    )


def _add_cases(suite: Element, result: Result, verbose: bool) -> None:
    cases = [(r.name, r.version, r.verdict, r.reason) for r in result.runtimes]
    for name, version, verdict, reason in cases or [
        ("model", None, result.verdict, "; ".join(result.obstacles))
    ]:
        label = f"{name}@{version}" if version else name
        case = SubElement(
            suite, "testcase", classname=printable(result.target), name=printable(label)
        )
        lines = [
            f"{f.severity} {f.rule}: {f.message} Fix: {f.fix}"
            for f in visible(result, verbose=verbose)
            if f.runtime in (None, name, label)
        ]
        outcome = SubElement(case, _OUTCOMES.get(verdict, "system-out"))
        outcome.text = "\n".join(map(printable, lines + stage_lines(result)))
        if verdict in _OUTCOMES:
            outcome.set("message", printable(reason or verdict))
