"""Markdown, for a pull request, a job summary or a model card."""

import re
from collections.abc import Iterator, Sequence

from validate_model.reports.choosing import Choice, choice_among
from validate_model.reports.model_card import card_lines, suits_a_card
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
    use_matrix,
    visible,
)
from validate_model.schema.results import Finding, Result

_CODE = re.compile(r"`([^`|<>&\[\]\\]+)`")
_ACTIVE = re.compile(r"[\\`*_\[\]<>|&!~$#@]|:(?=\S)|(?<=www)\.")


def escaped(text: str) -> str:
    """Escape text for Markdown, but keep its plain code spans."""
    pieces = _CODE.split(printable(text))
    return "".join(
        # The zero-width space keeps two spans that touch from merging their backticks.
        f"`{piece}`"
        if index % 2
        else _ACTIVE.sub(_entity, piece) or ("&#8203;" if 0 < index < len(pieces) - 1 else "")
        for index, piece in enumerate(pieces)
    )


def _entity(match: re.Match[str]) -> str:
    # GitHub links mentions, issue numbers and addresses even when they are written as entities.
    return f"&#{ord(match.group())};" + ("&#8203;" if match.group() in "@#:." else "")


def render(results: Sequence[Result], *, verbose: bool = False) -> str:
    """Write the results as Markdown."""
    if len(results) == 1 and suits_a_card(results[0]) and not verbose:
        return "\n".join(_card(results[0]))
    choice = choice_among(results)
    is_full = verbose or not choice or choice.needs_reports
    reports = _full_reports(results, verbose) if is_full else []
    compared = _table(*comparison_table(results))
    return "\n".join([*reports, *compared, *(_choice_lines(choice) if choice else ())])


def _choice_lines(choice: Choice) -> Iterator[str]:
    yield from (escaped(choice.caption), "", *_table(choice.headings, choice.rows))
    yield from (*(f"- {escaped(cause)}" for cause in choice.causes), "")


def _card(result: Result) -> Iterator[str]:
    yield from ("## Running on a Mac", "")
    yield from (*(f"- {escaped(line)}" for line in card_lines(result)), "")
    yield from ("The longest context in tokens, as validate-model predicts it for each Mac:", "")
    yield from _table(*fit_table(result))


def _full_reports(results: Sequence[Result], verbose: bool) -> list[str]:
    lines = []
    if len(results) > 1:
        lines += [f"**{tally(results)}**", ""]
        lines += _table(
            ("Rule", "Targets"), [(f"`{rule}`", str(n)) for rule, n in by_rule(results)]
        )
        lines += _table(*use_matrix(results))
    notes = [f"- {escaped(note)}" for note in shared_notes(results)]
    for result in results:
        lines += (line for line in _section(result, verbose) if line not in notes)
    if notes:
        lines += [*notes, ""]
    return lines


def _table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    if not rows:
        return []
    cells = [headings, ["---"] * len(headings), *([escaped(cell) for cell in row] for row in rows)]
    return [*(f"| {' | '.join(row)} |" for row in cells), ""]


def _section(result: Result, verbose: bool) -> Iterator[str]:
    revision = f" at `{result.revision[:8]}`" if result.revision else ""
    yield from (f"### {result.verdict.upper()}: {escaped(result.target + revision)}", "")
    runtimes = [
        (r.name, r.version or "not installed", r.verdict, basis(r)) for r in result.runtimes
    ]
    yield from _table(("Runtime", "Version", "Verdict", "Basis"), runtimes)
    findings = [
        (f.severity, f"`{f.rule}`", f.runtime or "all", place(f), _cause(f), f.fix)
        for f in visible(result, verbose=verbose)
    ]
    yield from _table(("Severity", "Rule", "Runtime", "File", "Cause", "Fix"), findings)
    uses = [(use.name, use.runtime, use.status, use.reason or "") for use in result.uses]
    yield from _table(("Use", "Runtime", "Status", "Why"), uses)
    yield from _table(*fit_table(result))
    yield from (f"- {escaped(line)}" for line in closing_lines(result, verbose=verbose))
    yield ""


def _cause(finding: Finding) -> str:
    return f"{finding.message} ({blamed(finding)})" if blamed(finding) else finding.message
