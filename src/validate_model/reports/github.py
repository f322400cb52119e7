"""GitHub Actions annotations, on the file and line of each finding."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from validate_model.reports.wording import printable, tally, visible
from validate_model.schema.results import Finding, Result

_LEVELS = {"error": "error", "warning": "warning", "info": "notice"}


def render(results: Sequence[Result], *, verbose: bool = False) -> str:
    """Write the findings as workflow commands."""
    lines = [line for result in results for line in _annotations(result, verbose)]
    return "\n".join([*lines, f"validate-model: {tally(results)}"]) + "\n"


def _data(text: str) -> str:
    """Escape text for use in a GitHub workflow command."""
    # The runner also obeys its older syntax, `##[command]`, anywhere in a line.
    return printable(text).replace("%", "%25").replace("##[", "## [")


def _command(level: str, properties: dict[str, object], message: str) -> str:
    pairs = (
        f"{key}={_data(str(value)).replace(':', '%3A').replace(',', '%2C')}"
        for key, value in properties.items()
        if value
    )
    return f"::{level} {','.join(pairs)}::{message}"


def _path(result: Result, finding: Finding) -> str | None:
    """Give a finding's file relative to the checkout; None for a Hub repo."""
    home = Path(finding.folder or result.target)
    if not finding.file or not os.path.exists(home):  # noqa: PTH110  (never raises)
        return None
    path = home / finding.file if home.is_dir() else home
    root = Path(os.environ.get("GITHUB_WORKSPACE") or Path.cwd())
    return (
        str(path.absolute().relative_to(root))
        if path.absolute().is_relative_to(root)
        else str(path)
    )


def _annotations(result: Result, verbose: bool) -> Iterator[str]:
    for finding in visible(result, verbose=verbose):
        file = _path(result, finding)
        title = finding.rule + (f" ({finding.runtime})" if finding.runtime else "")
        message = _data(f"{result.target}: {finding.message}") + "%0AFix: " + _data(finding.fix)
        properties = {"file": file, "line": file and finding.line, "title": title}
        yield _command(_LEVELS[finding.severity], properties, message)  # type: ignore[arg-type]
    if result.verdict == "incomplete":
        for reason in result.obstacles:
            yield _command(
                "error", {"title": "could not check"}, _data(f"{result.target}: {reason}")
            )
