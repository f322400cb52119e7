"""``dry_run()``: check a runtime's own command, without running it for real."""

import os
from collections.abc import Callable, Iterable
from typing import Any

from validate_model.api.option_values import make_options
from validate_model.api.validation import incomplete_on_error
from validate_model.pipeline.command_check import check_parsed_command, read_command
from validate_model.runtimes.registry import resolve
from validate_model.schema.commands import Command, python_of_program, recognise_command
from validate_model.schema.errors import UsageError
from validate_model.schema.options import Progress
from validate_model.schema.progress import cancellable
from validate_model.schema.request import (
    Request,
)
from validate_model.schema.results import Result


def dry_run(
    command: Iterable[str | os.PathLike[str]],
    *,
    progress: Callable[[str], None] | None = None,
    **options: Any,
) -> Result:
    """Check a command of a runtime or an app, given as a list of words. Nothing is written.

    ``options`` are those of ``validate``. A command that is unknown, that its own parser refuses
    or that names no model raises ``UsageError``.
    """
    parsed, request = recognise_command(command), Request(make_options(**options))
    with cancellable(progress) as report_progress:
        return check_command(parsed, request, report_progress)


def check_command(
    command: Command,
    request: Request,
    progress: Progress,
    on_parsed: Callable[[Command], None] = lambda _: None,
) -> Result:
    """Check a command on its own runtime, in the environment that its path or the options name.

    ``on_parsed`` is called with the parsed command, and may reject it by raising ``UsageError``.
    """
    options = request.options
    own = command.declared.runtime
    for spec in options.runtimes:
        if own is None:
            raise UsageError(f"{command.name} brings its own runtime, so --runtime cannot choose")
        if spec == "all" or resolve(spec).name != own:
            raise UsageError(f"{command.name} runs on {own}, and not on {spec}")
    python = options.python or command.python
    if own is None and python is None:
        python = python_of_program(command.name.split()[0])
    request = request.with_options(
        runtimes=options.runtimes or ((own,) if own else ()), python=python
    )

    def parse_and_check() -> Result:
        parsed = read_command(command, request, progress)
        on_parsed(parsed)
        return check_parsed_command(parsed, request, progress)

    return incomplete_on_error(command.name, parse_and_check)
