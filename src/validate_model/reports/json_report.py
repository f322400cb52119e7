"""The versioned JSON report."""

import json
from collections.abc import Sequence

from validate_model.schema.results import Report, Result


def render(results: Sequence[Result], *, verbose: bool = False) -> str:
    """Write the JSON report, with info findings too, in ASCII alone."""
    return json.dumps(Report(results=tuple(results)).model_dump(mode="json"), indent=2) + "\n"
