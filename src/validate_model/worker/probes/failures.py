"""Convert a runtime's exceptions and logged tracebacks to ``Failure`` records."""

import io
import re
import traceback
from collections.abc import Callable
from dataclasses import replace
from types import ModuleType
from typing import Any

from ..backends import NotForTask, ProcessorFailed
from ..compat.model_source import Traceback, place_among
from ..protocol import Failure, Obstacle, Phase, Refused, one_line

_MACHINE_ERROR = re.compile(
    r"bad_alloc|Unable to allocate|Attempting to allocate|Insufficient Memory|out of memory"
    r"|Too many open files|No space left|not (yet )?(implemented|supported) on (the )?CPU"
    r"|::eval_cpu\]|Only supports the GPU|No Metal back-end|Resource limit"
    r"|Command buffer execution failed|metal::Device",
    re.IGNORECASE,
)


# Config classes are left out, since their keywords come from the repo.
_WRONG_CALL = re.compile(
    r"(__call__|Kwargs\.__init__)\(\) (missing \d+ required|got an unexpected keyword|got multiple)"
)


_TRACEBACK = re.compile(
    r"Traceback \(most recent call last\):\n(?P<frames>(?: .*\n)+)"
    r"(?:\w+\.)*(?P<kind>\w+)(?:: (?P<message>.*))?"
)


def short_message(error: BaseException, limit: int) -> str:
    """Shorten an error's message, without the signatures that MLX lists after it."""
    return one_line(str(error).partition(". The following argument types")[0], limit)


def describe(error: BaseException, phase: Phase, model: Any = None) -> Failure:
    """Turn an exception of the runtime's into a ``Failure``.

    Raises ``Obstacle`` where the fault is this machine's, not the model's.
    """
    if isinstance(error, NotForTask):
        return Failure("unsupported", "ValueError", one_line(error), lacks_task=True)
    if isinstance(error, ProcessorFailed):
        return describe(error.__cause__ or error, "processor")
    raise_if_not_model_fault(error)
    message = short_message(error, 400)
    frames = Traceback(error)
    if phase == "build" and frames.while_importing and not isinstance(error, TypeError):
        phase, message = _import_failure(error, message)
    elif phase == "build" and frames.while_converting:
        phase = "convert"
    words = tuple(
        dict.fromkeys(re.findall(r"[A-Za-z_]\w+", " ".join([message, *frames.model_lines()])))
    )
    kind, module = type(error).__name__, frames.module_path(model)
    failure = Failure(phase, kind, message, module, words, frames.in_config_class)
    located = replace(failure, place=frames.place(), values=frames.values())
    return _with_what_it_names(replace(located, names_read=frames.names_read()))


def failure_of(run: Callable[[], object], output: io.StringIO, model: Any = None) -> Failure | None:
    """Call ``run``, and return its failure, if any. ``output`` holds what it has printed."""
    try:
        run()
    except SystemExit as ending:
        printed = ending.code if isinstance(ending.code, str) else output.getvalue()
        return logged_failure(printed) or _exit_message(printed, ending)
    except Exception as error:
        return describe(error, "command", model)
    return None


def logged_failure(log: str) -> Failure | None:
    """Describe the last traceback in a program's log, if it has one."""
    found = list(_TRACEBACK.finditer(log))
    # Once mlx-lm 0.32's generating thread has died, each request logs only that it has.
    causes = [one for one in found if "thread died" not in (one["message"] or "")]
    last = next(reversed(causes or found), None)
    if last is None:
        return None
    frames = re.findall(r'File "([^"]+)", line (\d+)', last["frames"])
    failure = Failure("command", last["kind"], one_line(last["message"] or "", 400))
    raise_if_machine_is_at_fault(str(failure))
    return replace(failure, place=place_among((file, int(line)) for file, line in frames))


def _exit_message(printed: str, ending: SystemExit) -> Failure:
    """Pick the reason out of what a command printed before it exited."""
    lines = [line.strip() for line in printed.splitlines() if line.strip()][-12:]
    start = next((n for n, line in enumerate(lines) if re.search("(?i)error", line)), -1)
    message = one_line(" ".join(lines[start:]), 400) or f"exit code {ending.code}"
    raise_if_machine_is_at_fault(message)
    return Failure("command", "", message)


def raise_if_machine_is_at_fault(message: str) -> None:
    """Raise ``Obstacle`` if an error message points to this machine or to the sandbox."""
    if Refused.WORDS in message:
        raise Obstacle(message[message.index(Refused.WORDS) :])
    if _MACHINE_ERROR.search(message):
        raise Obstacle(f"this machine cannot run the model: {message}", "machine")


def _with_what_it_names(failure: Failure) -> Failure:
    """Add the config keys, the tensor name and the other facts parsed from a failure's message."""
    kind, text = failure.kind, failure.message
    is_own_bug = bool(_WRONG_CALL.search(text))
    lacks_keys = kind == "TypeError" and not is_own_bug
    required = re.findall(r"'(\w+)'", text.partition("required")[2]) if lacks_keys else []
    absent = (
        re.fullmatch(r"'(?:(\w+)|([\w-]+(?:\.[\w-]+)+))'", text) if kind == "KeyError" else None
    )
    named = re.search(r"field '(\w+)'", text) or re.search(r"'(\w+)'\W*(Found.*)?$", text)
    return replace(
        failure,
        required_keys=(absent[1],) if absent and absent[1] else tuple(required),
        lost_tensor=absent and absent[2],
        named_key=named and named[1],
        is_own_bug=is_own_bug,
        needs_repo_code="trust_remote_code" in text or "custom code" in text,
    )


def raise_if_not_model_fault(error: BaseException) -> None:
    """Raise ``Obstacle`` for an error that is this machine's fault, or ours.

    Every probe calls this before it reports an error, so that none is blamed on the model.
    """
    if isinstance(error, Obstacle):
        raise error
    message = short_message(error, 400)
    for linked in filter(None, (error, error.__cause__)):
        raise_if_machine_is_at_fault(short_message(linked, 400))
    if isinstance(error, MemoryError) or _lacks_kernel(error):
        raise Obstacle(
            f"this machine cannot run the model: {message or 'out of memory'}", "machine"
        )
    _raise_if_we_called_wrongly(error)


def _lacks_kernel(error: BaseException) -> bool:
    """Whether MLX lacks an operation on this device. A missing gradient is not device-specific."""
    text = str(error)
    is_mlxs = type(error) is RuntimeError and "vjp" not in text.lower()
    return is_mlxs and bool(re.search(r"\bNYI\b", text))


def _raise_if_we_called_wrongly(error: BaseException) -> None:
    """Raise ``Obstacle`` if the worker's own code used an API that this release lacks."""
    *_, (frame, _line) = (None, 0), *traceback.walk_tb(error.__traceback__)
    if frame is None or not frame.f_globals["__name__"].startswith(__name__.rsplit(".", 2)[0]):
        return
    lacks_name = isinstance(error, AttributeError) and isinstance(error.obj, ModuleType)
    of_a_function = isinstance(error, TypeError) and re.match(
        r"\S+\(\) (got|takes|missing)", str(error)
    )
    if lacks_name or of_a_function or isinstance(error, ImportError):
        raise Obstacle(
            f"this release of the runtime is not supported ({one_line(error)})",
            "unsupported-release",
        )


def _import_failure(error: BaseException, message: str) -> tuple[Phase, str]:
    # mlx-lm 0.32.2 reports any ImportError as an unsupported type, and its olmo module exits.
    cause = error if isinstance(error, ImportError) else error.__cause__
    package = getattr(cause, "name", None)
    if isinstance(error, SystemExit):
        needed = getattr(error.__context__, "name", None)
        wanted = f"the package that provides `{needed}`" if needed else "an optional package"
        return "dependency", f"its module exits on import, for want of {wanted}"
    if isinstance(cause, ImportError) and package and not package.startswith("mlx_"):
        raise Obstacle(
            f"this architecture needs the package `{package}`; install it", "extra-missing"
        )
    return "unsupported", message
