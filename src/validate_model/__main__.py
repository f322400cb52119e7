"""The command-line entry point: start-up, signal handling and the top-level error handler."""

import atexit
import contextlib
import gc
import os
import signal
import sys

from validate_model.cli.streams import WithoutSecrets, tolerate_closed_streams
from validate_model.schema.errors import CannotCheck, UsageError

_NO_LOCAL_CHECK = ("-h", "--help", "--version", "--explain", "--scheduler")


def main() -> None:
    """Run the command with this process's arguments."""
    # Start-up is mostly imports, which create little garbage, so run the collector less often.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    # Treat these signals like Ctrl-C: unwinding the stack is what removes the child process and the
    # temporary files.
    for stop in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(stop) != signal.SIG_IGN:  # as under nohup
            signal.signal(stop, signal.default_int_handler)
    tolerate_closed_streams()
    run_command(sys.argv[1:])


def run_command(arguments: list[str]) -> None:
    """Run the CLI and exit with its code. An exception is printed as one line, and exits with 2."""
    with contextlib.redirect_stderr(WithoutSecrets(sys.stderr)):
        _run(arguments)


def _run(arguments: list[str]) -> None:
    try:
        _warm_up(arguments)
        from validate_model.cli.options import app

        # The arguments after `--dry-run` belong to another program, so Typer must not parse them.
        end = arguments.index("--dry-run") + 1 if "--dry-run" in arguments else len(arguments)
        rest = arguments[end + (arguments[end : end + 1] == ["--"]) :]
        if "--dry-run" not in arguments:
            _refuse_a_command(arguments)
        app(arguments[:end], prog_name="validate-model", obj=rest)
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        if os.environ.get("VALIDATE_MODEL_DEBUG"):
            raise
        from validate_model.reports.wording import printable

        expected = isinstance(error, UsageError | CannotCheck | OSError)
        message = str(error) if expected else f"a bug of ours, not of the model: {error!r}"
        print(f"validate-model: {printable(message)}", file=sys.stderr)
        sys.exit(2)


def _refuse_a_command(arguments: list[str]) -> None:
    """Point to ``--dry-run`` if the arguments are another program's command."""
    if not arguments or arguments[0].startswith("-") or os.path.lexists(arguments[0]):
        return
    from validate_model.schema.commands import recognise_command

    try:
        name = recognise_command(arguments).name
    except UsageError:
        return
    raise UsageError(f"{name} is a command; to check it, put --dry-run before it")


def _warm_up(arguments: list[str]) -> None:
    """Start a worker before the options are parsed, since its imports are the longest wait."""
    if arguments and not any(argument.startswith(_NO_LOCAL_CHECK) for argument in arguments):
        from validate_model.runtimes.pool import likely_environment, warm_up
        from validate_model.runtimes.process import OURS

        names_runtime = any(argument.startswith("--runtime") for argument in arguments)
        warm_up(OURS if names_runtime else likely_environment(arguments[0]))


if __name__ == "__main__":
    main()
