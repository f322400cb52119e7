"""The report for a terminal: the verdict first, and a few lines for a healthy repo."""

from collections.abc import Iterator, Sequence

from validate_model.reports.choosing import Choice, choice_among
from validate_model.reports.predictions import fit_table
from validate_model.reports.wording import (
    basis,
    blamed,
    by_rule,
    closing_lines,
    comparison_table,
    place,
    printable,
    shared_notes,
    tally,
    visible,
)
from validate_model.schema.results import Result

_COLOURS = {
    "pass": 32,
    "warn": 33,
    "warning": 33,
    "fail": 31,
    "error": 31,
    "incomplete": 35,
    "info": 36,
}


def render(results: Sequence[Result], *, verbose: bool = False, colour: bool = False) -> str:
    """Write the results for a terminal."""
    choice = choice_among(results)
    if choice and not (verbose or choice.needs_reports):
        parts = (
            _choice_lines(choice, " -v gives the full reports."),
            _table(*comparison_table(results)),
        )
        return "\n\n".join(filter(None, map("\n".join, parts))) + "\n"
    notes = [f"  {printable(note)}" for note in shared_notes(results)]
    blocks = [
        "\n".join(line for line in _lines(result, verbose, colour) if line not in notes)
        for result in results
    ]
    if len(results) > 1:
        counts = [f"  {count:>5,}  {rule}" for rule, count in by_rule(results)]
        blocks.append("\n".join([tally(results), *counts, *notes]))
    blocks.append("\n".join(_table(*comparison_table(results))))
    if choice:
        blocks.append("\n".join(_choice_lines(choice)))
    return "\n\n".join(filter(None, blocks)) + "\n"


def _choice_lines(choice: Choice, hint: str = "") -> Iterator[str]:
    yield from (choice.caption + hint, "")
    yield from _table(choice.headings, choice.rows)
    if choice.causes:
        yield from ("", *(f"  {printable(cause)}" for cause in choice.causes))


def _lines(result: Result, verbose: bool, colour: bool) -> Iterator[str]:
    def painted(word: str, text: str) -> str:
        return f"\x1b[1;{_COLOURS[word]}m{text}\x1b[0m" if colour else text

    about = [f"at {result.revision[:8]}"] if result.revision else []
    if len(result.runtimes) == 1:
        only = result.runtimes[0]
        state = f" {only.version}, {basis(only)}" if only.version else ", not installed"
        about.append(only.name + state)
    suffix = f"  ({'; '.join(about)})" if about else ""
    yield f"{painted(result.verdict, result.verdict.upper())}  {printable(result.target + suffix)}"
    if len(result.runtimes) > 1:
        for runtime in result.runtimes:
            why = printable(runtime.reason or "")
            verdict = painted(runtime.verdict, f"{runtime.verdict:<10}")
            row = (
                f"  {runtime.name:<10}  {runtime.version or '-':<7}  {verdict}  {basis(runtime):<9}"
            )
            yield f"{row}  {why if len(why) < 70 else why[:67] + '...'}".rstrip()
    for finding in visible(result, verbose=verbose):
        owner = finding.runtime if len(result.runtimes) > 1 else None
        details = ", ".join(
            filter(
                None, [owner, finding.effect.replace("none", ""), place(finding), blamed(finding)]
            )
        )
        heading = f"  {painted(finding.severity, finding.severity)} {finding.rule}"
        yield heading + (f" ({printable(details)})" if details else "")
        yield f"    {printable(finding.message)}"
        yield f"    fix: {printable(finding.fix)}"
    for use in result.uses:
        owner = f"{use.runtime:<10}  " if len(result.runtimes) > 1 else ""
        yield printable(f"  {owner}{use.name:<12}  {use.status:<9}  {use.reason or ''}".rstrip())
    yield from (f"  {printable(line)}" for line in closing_lines(result, verbose=verbose))
    yield from _table(*fit_table(result))


def _table(headings: list[str], rows: list[list[str]]) -> Iterator[str]:
    """Align a table's columns, the first to the left and the others to the right."""
    widths = [max(map(len, column)) for column in zip(headings, *rows, strict=False)]
    if rows:
        for first, *others in (headings, *rows):
            cells = map(str.rjust, others, widths[1:])
            yield printable("  ".join(["", first.ljust(widths[0]), *cells]).rstrip())
