"""The table that compares several models for one Mac."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from validate_model.reports.predictions import round_figure
from validate_model.schema.results import Result
from validate_model.schema.sizes import size_in_words

_WORKING_FIRST = ("pass", "warn", "incomplete", "fail")
_UNUSABLE = ("crashes", "wrong")


class Choice(NamedTuple):
    """The comparison table, its caption, and one line of explanation per failing model."""

    headings: list[str]
    rows: list[list[str]]
    causes: list[str]
    caption: str
    # `--fit` was asked for, whose tables only the full reports have.
    needs_reports: bool


def choice_among(results: Sequence[Result]) -> Choice | None:
    """Compare the results, if there are several and they were checked for a Mac."""
    if len(results) < 2 or not any(result.measurements.mac for result in results):
        return None
    named = sorted(
        zip(_short_names(results), results, strict=True),
        key=lambda pair: (_WORKING_FIRST.index(pair[1].verdict), bool(_failing_uses(pair[1]))),
    )
    cells = [{"Model": name} | _cells(result) for name, result in named]
    headings = [heading for heading in cells[0] if any(row[heading] for row in cells)]
    rows = [[row[heading] or "-" for heading in headings] for row in cells]
    causes = [f"{name}: {cause}" for name, result in named if (cause := _cause(result))]
    return Choice(headings, rows, causes, _caption(results), any(r.fit for r in results))


def _short_names(results: Sequence[Result]) -> list[str]:
    """The targets, without the folder that all of them lie in."""
    names = [result.target.removesuffix("/config.json").rstrip("/") for result in results]
    if not all(name.startswith("/") for name in names):
        return names
    shared = os.path.commonpath([name.rpartition("/")[0] or "/" for name in names])
    return [name.removeprefix(shared).lstrip("/") for name in names]


def _failing_uses(result: Result) -> list[str]:
    failing = [use.name for use in result.uses if use.status in _UNUSABLE]
    # Whoever chooses a model to serve most often wants it for an agent.
    lacks_tools = any((use.name, use.status) == ("tools", "absent") for use in result.uses)
    return list(dict.fromkeys([*failing, *["no tools"] * lacks_tools]))


def _cells(result: Result) -> dict[str, str]:
    found = result.measurements
    longest, wait = found.longest_context, found.first_token_seconds
    was_served = any(use.status == "works" for use in result.uses)
    return {
        "Verdict": result.verdict,
        "Size": size_in_words(found.weight_bytes) if found.weight_bytes else "",
        "Longest context": "" if longest is None else f"{longest:,}",
        "Tokens/s": round_figure(found.generation_tps) if found.generation_tps else "",
        "First token": f"{round_figure(wait)} s" if wait else "",
        "Uses that fail": ", ".join(_failing_uses(result)) or ("none" if was_served else ""),
    }


def _cause(result: Result) -> str:
    if result.verdict == "incomplete":
        return f"could not check: {next(iter(result.obstacles), '')}"
    # Errors come first. A model also fails on a warning, with `--strict`.
    return next((f"{f.rule}: {f.message}" for f in result.findings if result.verdict == "fail"), "")


def _caption(results: Sequence[Result]) -> str:
    figures = [result.measurements for result in results]
    if timed := next((found for found in figures if found.generation_tps), None):
        spread = max(timed.generation_tps_spread or 1, timed.prompt_tps_spread or 1) - 1
        return (
            f"Predicted for an {timed.chip} and a prompt of {timed.context_length:,} tokens; four "
            f"in five runs are within {spread:.0%}."
        )
    return 'The contexts are predictions. A chip, as in --mac "M4 Pro 24GB", adds the speeds.'
