"""Enter a runtime's command as its script would, and change its arguments once they are parsed."""

import argparse
import importlib
import inspect
import io
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import Any

from ..protocol import one_line
from ..protocol.commands import Invocation, Parsed
from .early_stop import EarlyStop
from .hooks import intercepting
from .patching import patched


def module_of(invocation: Invocation) -> Any:
    """Import the module that has a command's ``main``."""
    return importlib.import_module(invocation.module)


@contextmanager
def _in_folder(folder: str) -> Iterator[None]:
    before = os.open(".", os.O_RDONLY)  # by descriptor, since it may have been deleted
    try:
        os.chdir(folder)
        yield
    finally:
        os.chdir(before)
        os.close(before)


def run_main(
    invocation: Invocation, change: Callable[[Any], None], output: io.StringIO | None = None
) -> None:
    """Run a command's ``main``. ``change`` gets its settings, before anything acts on them."""
    module, output = module_of(invocation), output or io.StringIO()

    def parse(parse_args: Any, parser: Any, *given: Any, **options: Any) -> Any:
        change(settings := parse_args(parser, *given, **options))
        return settings

    def run(start: Any, settings: Any) -> None:
        change(settings)
        start(settings)

    with ExitStack() as stack:
        if _reads_yaml(module):  # its settings are whole only when `run` gets them
            stack.enter_context(intercepting(module, "run", run))
        else:
            stack.enter_context(intercepting(argparse.ArgumentParser, "parse_args", parse))
        stack.enter_context(patched(sys, "argv", [invocation.module, *invocation.arguments]))
        stack.enter_context(patched(os, "environ", dict(os.environ)))
        stack.enter_context(_in_folder(invocation.folder))
        stack.enter_context(redirect_stdout(output))
        stack.enter_context(redirect_stderr(output))
        module.main()


def _reads_yaml(module: Any) -> bool:
    return hasattr(module, "CONFIG_DEFAULTS")


def parse_arguments(invocation: Invocation) -> Parsed:
    """Parse a command. Its model is None unless it names one, whatever the runtime's default."""
    module, output = module_of(invocation), io.StringIO()

    def without_a_default_model(parse_args: Any, parser: Any, *_: Any) -> Any:
        return parse_args(parser, None, argparse.Namespace(model=None))

    with ExitStack() as stack:
        parser = argparse.ArgumentParser
        stack.enter_context(intercepting(parser, "parse_args", without_a_default_model))
        if _reads_yaml(module):
            stack.enter_context(patched(module, "CONFIG_DEFAULTS", {}))
        try:
            with EarlyStop() as stop:
                run_main(invocation, stop, output)
        except SystemExit:
            complaint = output.getvalue().rpartition(": error: ")
            return Parsed(refusal=one_line(complaint[2], 400) if complaint[1] else "it only prints")
        except Exception as error:
            return Parsed(refusal=f"{type(error).__name__}: {one_line(error, 400)}")
    if not stop.was_called:
        return Parsed(refusal="it ends without reading its arguments")
    given = vars(stop.value)
    defaults = getattr(module, "CONFIG_DEFAULTS", {})
    unset = {key: value for key, value in defaults.items() if given.get(key) is None}
    settings = given | unset | {"model": given.get("model")}
    return Parsed(settings, unread_keys=_unread_keys(module, given), default_keys=tuple(unset))


def _unread_keys(module: Any, settings: dict[Any, Any]) -> tuple[str, ...]:
    """The keys of a YAML file that are no flag, no default, and no name in the data loader."""
    if not _reads_yaml(module):
        return ()
    known = {*module.CONFIG_DEFAULTS, *vars(module.build_parser().parse_known_args([])[0])}
    loader = inspect.getsource(sys.modules[module.load_dataset.__module__])
    return tuple(str(key) for key in settings if key not in known and f'"{key}"' not in loader)
