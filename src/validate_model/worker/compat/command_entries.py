"""Run a runtime's command-line entry point, and edit its arguments after they are parsed."""

import argparse
import importlib
import inspect
import io
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from typing import Any

from ..protocol import Obstacle, one_line
from ..protocol.commands import Invocation, Parsed
from .early_stop import EarlyStop
from .hooks import intercepting
from .patching import patched


def module_of(invocation: Invocation) -> Any:
    """Import the module that has a command's ``main``."""
    return importlib.import_module(invocation.module)


def run_main(invocation: Invocation, change: Callable[[Any], None], output: io.StringIO) -> None:
    """Run a command's ``main``, calling ``change`` on the parsed settings before they are used.

    The command's exceptions propagate. A non-zero exit raises ``SystemExit``.
    """

    def parse(parse_args: Any, parser: Any, *given: Any, **options: Any) -> Any:
        settings = parse_args(parser, *given, **options)
        defaults = {one.dest: _default_of(one) for one in _actions(parser, invocation.arguments)}
        _apply_overrides(settings, invocation, defaults)
        change(settings)
        return settings

    def run(start: Any, settings: Any) -> None:
        flags = vars(module.build_parser().parse_known_args([])[0])
        _apply_overrides(settings, invocation, flags | module.CONFIG_DEFAULTS)
        change(settings)
        start(settings)

    with ExitStack() as stack:
        stack.enter_context(patched(sys, "argv", [invocation.module, *invocation.arguments]))
        stack.enter_context(patched(sys, "stdin", io.StringIO(invocation.typed)))
        stack.enter_context(redirect_stdout(output))
        stack.enter_context(redirect_stderr(output))
        module = module_of(invocation)
        if _reads_yaml(module):  # the YAML file is merged in only just before `run`
            stack.enter_context(intercepting(module, "run", run))
        else:
            stack.enter_context(intercepting(argparse.ArgumentParser, "parse_args", parse))
        try:
            module.main()
        except SystemExit as ending:
            if ending.code:
                raise


def _default_of(action: Any) -> Any:
    """A flag's value when it is not given. argparse converts a default that is a string."""
    is_text = isinstance(action.default, str) and action.default != argparse.SUPPRESS
    is_converted = is_text and action.type
    return action.type(action.default) if is_converted else action.default


def _apply_overrides(settings: Any, invocation: Invocation, defaults: dict[str, Any]) -> None:
    """Reset the settings in ``invocation.without``, and set those in ``invocation.instead``."""
    for key in invocation.without:
        if key in defaults:
            setattr(settings, key, defaults[key])
        else:
            vars(settings).pop(key, None)
    vars(settings).update(invocation.instead)


def _actions(parser: Any, words: tuple[str, ...]) -> Iterator[Any]:
    """Yield a parser's argparse actions, and those of the subcommand that ``words[0]`` names."""
    for action in parser._actions:
        yield action
        if isinstance(action, argparse._SubParsersAction) and words[0] in action.choices:
            yield from action.choices[words[0]]._actions


def _reads_yaml(module: Any) -> bool:
    return hasattr(module, "CONFIG_DEFAULTS")


def parse_arguments(invocation: Invocation) -> Parsed:
    """Parse a command's arguments. ``model`` is None unless given, even if it has a default."""
    try:
        module, output = module_of(invocation), io.StringIO()
    except ImportError as error:
        reason = f"{invocation.name} does not import in {sys.executable} ({error})"
        raise Obstacle(f"{reason}; name its environment with --python", "extra-missing") from None
    typed: set[str] = set()

    def without_a_default_model(parse_args: Any, parser: Any, words: Any = None, *_: Any) -> Any:
        settings = parse_args(parser, words, argparse.Namespace(model=None))
        typed.update(_typed_keys(parser, invocation.arguments))
        return settings

    with ExitStack() as stack:
        parser = argparse.ArgumentParser
        stack.enter_context(intercepting(parser, "parse_args", without_a_default_model))
        if _reads_yaml(module):
            stack.enter_context(patched(module, "CONFIG_DEFAULTS", {}))
        try:
            with EarlyStop() as stop:
                run_main(invocation, stop, output)
        except SystemExit:
            complaint = output.getvalue().rpartition("error: ")[2]
            return Parsed(refusal=one_line(complaint, 400))
        except Exception as error:
            return Parsed(refusal=f"{type(error).__name__}: {one_line(error, 400)}")
    if not stop.was_called:
        return Parsed(refusal="it only prints")
    given = vars(stop.value)
    defaults = getattr(module, "CONFIG_DEFAULTS", {})
    unset = {key: value for key, value in defaults.items() if given.get(key) is None}
    settings = given | unset | {"model": given.get("model")}
    if _reads_yaml(module):  # any value other than the parser's default came from the user
        unflagged = vars(module.build_parser().parse_known_args([])[0])
        typed |= {k for k, v in given.items() if v is not None and v != unflagged.get(k)}
    untyped = tuple(map(str, settings.keys() - (typed - set(invocation.without))))
    return Parsed(settings, unread_keys=_unread_keys(module, given), default_keys=untyped)


def _typed_keys(parser: Any, words: tuple[str, ...]) -> Iterator[str]:
    """Yield the name of each setting whose flag is in ``words``, in full or abbreviated."""
    flags = [word.partition("=")[0] for word in words if word.startswith("-")]
    known = {flag: one.dest for one in _actions(parser, words) for flag in one.option_strings}
    for flag in flags:
        longer = [key for full, key in known.items() if full.startswith(flag) and len(flag) > 2]
        yield from [known[flag]] if flag in known else longer[:1]


def _unread_keys(module: Any, settings: dict[Any, Any]) -> tuple[str, ...]:
    """List the YAML keys that match no flag, no default and no key that the data loader reads."""
    if not _reads_yaml(module):
        return ()
    known = {*module.CONFIG_DEFAULTS, *vars(module.build_parser().parse_known_args([])[0])}
    loader = inspect.getsource(sys.modules[module.load_dataset.__module__])
    return tuple(str(key) for key in settings if key not in known and f'"{key}"' not in loader)
