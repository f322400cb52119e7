"""The versioned JSON report."""

import json
from collections.abc import Sequence

from validate_model.schema.results import Report, Result


def render(results: Sequence[Result], *, verbose: bool = False) -> str:
    """Write the JSON report, with info findings too, in ASCII alone."""
    report = Report(results=tuple(results)).model_dump(mode="json")
    if not verbose:  # a report is often shared, and the user's rows may be private
        for summary in (summary for result in report["results"] for summary in result["data"]):
            summary.update(first_row_masked=None, first_row_learnt=None)
    return json.dumps(report, indent=2) + "\n"
