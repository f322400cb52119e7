"""Check one target or one command, and turn whatever stops that into a result."""

import os
import traceback
from collections.abc import Callable

from validate_model.loaders.opening import model_name
from validate_model.loaders.targets import HubRepo, locate
from validate_model.pipeline.command_check import check_parsed_command, read_command
from validate_model.pipeline.run import run_check
from validate_model.runtimes.registry import resolve
from validate_model.schema.commands import Command, python_of_program
from validate_model.schema.errors import CannotCheck, UsageError
from validate_model.schema.options import Progress
from validate_model.schema.progress import ignore_progress
from validate_model.schema.request import (
    CopiedFrom,
    Request,
)
from validate_model.schema.results import Result, incomplete_result


def check(
    target: str,
    request: Request,
    progress: Progress = ignore_progress,
    pinned: HubRepo | None = None,
) -> Result:
    """Check one target. Whatever stops the check makes its result ``incomplete``."""
    return incomplete_on_error(target, lambda: run_check(target, request, progress, pinned))


def incomplete_on_error(target: str, run: Callable[[], Result]) -> Result:
    """Run a check, and turn whatever stops it into a result that is ``incomplete``."""
    try:
        return run()
    except UsageError:
        raise
    except CannotCheck as obstacle:
        return incomplete_result(target, obstacle)
    except OSError as error:
        reason = f"this machine refused an operation: {error}"
        return incomplete_result(target, CannotCheck(reason, "machine"))
    except Exception as error:
        if os.environ.get("VALIDATE_MODEL_DEBUG"):
            traceback.print_exc()
        reason = (
            f"a bug in validate-model, not in the model: {error!r}; VALIDATE_MODEL_DEBUG=1 shows "
            "where"
        )
        return incomplete_result(target, CannotCheck(reason, "our-bug"))


def request_for_repaired_copy(source: str, request: Request) -> Request:
    """Return the request for checking a repaired copy under its source model's name."""
    return request.plus(CopiedFrom(model_name(locate(source))))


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
