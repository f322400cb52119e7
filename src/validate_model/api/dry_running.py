"""``dry_run()``: check a runtime's own command, without running it for real."""

import functools
import os
from collections.abc import Callable, Iterable
from typing import Any

from validate_model.api.checking import check_command
from validate_model.api.option_values import make_options
from validate_model.schema.commands import recognise_command
from validate_model.schema.progress import cancellable
from validate_model.schema.request import (
    Request,
)
from validate_model.schema.results import Result


def dry_run(
    command: Iterable[str | os.PathLike[str]],
    *,
    explain: str | None = None,
    progress: Callable[[str], None] | None = None,
    **options: Any,
) -> Result:
    """Check a command of a runtime or an app, given as a list of words. Nothing is written.

    ``explain`` and ``options`` are those of ``validate``. A command that is unknown, that its own
    parser refuses or that names no model raises ``UsageError``.
    """
    parsed, request = recognise_command(command), Request(make_options(**options))
    with cancellable(progress) as report_progress:
        if explain is None:
            return check_command(parsed, request, report_progress)
        from validate_model.api.reproducing import reproduce_with

        check = functools.partial(check_command, parsed, progress=report_progress)
        return reproduce_with(explain, check, request)
