"""``dry_run()``: check a runtime's own command, without running it for real."""

import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from validate_model.api.option_values import make_options
from validate_model.api.validation import guarded
from validate_model.pipeline.rehearsal import parsed_command, rehearsed
from validate_model.runtimes.registry import resolve
from validate_model.schema.commands import Command, recognised
from validate_model.schema.errors import UsageError
from validate_model.schema.options import Options, Progress
from validate_model.schema.results import Result


def dry_run(
    command: Iterable[str | os.PathLike[str]],
    *,
    progress: Callable[[str], None] | None = None,
    **options: Any,
) -> Result:
    """Check a command of mlx-lm or mlx-vlm, given as a list of words. Nothing is written.

    ``options`` are those of ``validate``. A command that is unknown, that its own parser refuses
    or that names no model raises ``UsageError``.
    """
    return check_command(recognised(command), make_options(**options), progress or (lambda _: None))


def check_command(
    command: Command,
    options: Options,
    progress: Progress,
    on_parsed: Callable[[Command], None] = lambda _: None,
) -> Result:
    """Check a command on its own runtime, in the environment that its path or the options name.

    ``on_parsed`` is shown the command with its settings, and may refuse it with ``UsageError``.
    """
    for spec in options.runtimes:
        if spec == "all" or resolve(spec).name != command.runtime:
            raise UsageError(f"{command.name} runs on {command.runtime}, and not on {spec}")
    options = replace(
        options,
        runtimes=options.runtimes or (command.runtime,),
        python=options.python or command.python,
    )

    def parse_and_check() -> Result:
        parsed = parsed_command(command, options, progress)
        on_parsed(parsed)
        return rehearsed(parsed, options, progress)

    return guarded(command.name, parse_and_check)
