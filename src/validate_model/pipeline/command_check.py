"""Check a ``--dry-run`` command: derive the target and the options from its arguments."""

from dataclasses import replace
from pathlib import Path

from validate_model.loaders.opening import open_target
from validate_model.loaders.targets import Target
from validate_model.pipeline.command_requests import parsed_command, request_for
from validate_model.pipeline.preparing import prepare_runtime
from validate_model.pipeline.run import new_session, run_check
from validate_model.runtimes.registry import resolve
from validate_model.runtimes.tasks import text_generation
from validate_model.schema.commands import Command
from validate_model.schema.errors import CannotCheck, UsageError
from validate_model.schema.options import Progress
from validate_model.schema.request import (
    Request,
)
from validate_model.schema.results import Result, incomplete_result
from validate_model.schema.snapshot import CHAT_TEMPLATE


def check_parsed_command(command: Command, request: Request, progress: Progress) -> Result:
    """Check the model that a parsed command names, for the job that the command does."""
    options = request.options
    if (name := command.model) is None:
        raise UsageError(f"the command names no model; give {command.name} one with --model")
    if command.writes_a_model and (options.against or options.passage):
        raise UsageError(
            "a dry run computes no weights, so --against, --text and --data have nothing to "
            "measure; run the command, and use them on its output"
        )
    # No stage needs the weights, so they are read only if a depth asks for them.
    depth = options.depth or (None if Path(name).is_file() else "headers")
    request = request_for(command, request.with_options(depth=depth))
    try:
        target = _with_its_template(open_target(name, request, progress), command)
    except CannotCheck as obstacle:
        return incomplete_result(name, obstacle)
    return run_check(replace(target, is_adapter=False), request, progress)


def read_command(command: Command, request: Request, progress: Progress) -> Command:
    """Parse a command in the environment that the request names."""
    options = request.options
    with new_session(request, progress) as session:
        spec = next(iter(options.runtimes), text_generation().default)
        return parsed_command(
            session, command, prepare_runtime(session, resolve(spec), options.python, options.mlx)
        )


def _with_its_template(target: Target, command: Command) -> Target:
    """Replace the repo's chat template with the command's ``--chat-template``, if it has one."""
    if not (template := command.settings.get("chat_template")) or target.depth == "config":
        return target
    snapshot, data = target.snapshot, str(template).encode(errors="replace")
    contents, sizes = {CHAT_TEMPLATE: data}, {CHAT_TEMPLATE: len(data)}
    changed = replace(snapshot, contents=snapshot.contents | contents, sizes=snapshot.sizes | sizes)
    return replace(target, snapshot=changed)
