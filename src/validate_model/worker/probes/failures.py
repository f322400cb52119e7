"""Turn an exception from the runtime into evidence."""

import linecache
import re
import traceback
from dataclasses import replace
from types import ModuleType
from typing import Any

from ..backends import NotForTask, ProcessorFailed
from ..protocol import Failure, Obstacle, Phase, one_line

_THIS_MACHINE = re.compile(
    r"bad_alloc|Unable to allocate|Attempting to allocate|Insufficient Memory|out of memory"
    r"|Too many open files|No space left|\bNYI\b|not (yet )?(implemented|supported) on (the )?CPU"
    r"|::eval_cpu\]|Only supports the GPU|No Metal back-end|Resource limit"
    r"|Command buffer execution failed|metal::Device",
    re.IGNORECASE,
)
_CONVERSION = re.compile(r"sanitize|quantiz|_transform_")
_IMPORTING = ("_get_classes", "get_model_and_args", "get_model_class")


def gist(error: BaseException, limit: int) -> str:
    """MLX follows a wrong argument with every signature of the function."""
    return one_line(str(error).partition(". The following argument types")[0], limit)


def describe(error: BaseException, phase: Phase, model: Any = None) -> Failure:
    """Raises ``Obstacle`` where the fault is this machine's, not the model's."""
    if isinstance(error, NotForTask):
        return Failure("unsupported", "ValueError", one_line(error), lacks_task=True)
    if isinstance(error, ProcessorFailed):
        return describe(error.__cause__ or error, "processor")
    raise_if_ours(error)
    message = gist(error, 400)
    if isinstance(error, MemoryError) or _THIS_MACHINE.search(message):
        raise Obstacle(f"this machine cannot run the model: {message or 'out of memory'}")
    frames = list(traceback.walk_tb(error.__traceback__))
    functions = [frame.f_code.co_name for frame, _ in frames]
    importing = any(name in functions for name in _IMPORTING) and not isinstance(error, TypeError)
    if phase == "build" and importing:
        phase, message = _import_failure(error, message)
    elif phase == "build" and any(map(_CONVERSION.search, functions)):
        phase = "convert"
    paths = {} if model is None else {id(module): path for path, module in model.named_modules()}
    module, words = None, re.findall(r"[A-Za-z_]\w+", message)
    lines: list[str] = []
    for frame, line in reversed(frames):
        module = module or paths.get(id(frame.f_locals.get("self")))
        # The outer lines only build or call the layers, whatever is wrong in them.
        text = linecache.getline(frame.f_code.co_filename, line)
        if "/models/" in frame.f_code.co_filename and (not lines or " in range(" not in text):
            lines.append(text)
    words += re.findall(r"[A-Za-z_]\w+", " ".join(lines))
    in_config_class = any("/configuration_" in frame.f_code.co_filename for frame, _ in frames)
    kind = type(error).__name__
    failure = Failure(phase, kind, message, module, tuple(dict.fromkeys(words)), in_config_class)
    return _with_what_it_names(failure)


def _with_what_it_names(failure: Failure) -> Failure:
    kind, text = failure.kind, failure.message
    required = re.findall(r"'(\w+)'", text.partition("required")[2]) if kind == "TypeError" else []
    absent = (
        re.fullmatch(r"'(?:(\w+)|([\w-]+(?:\.[\w-]+)+))'", text) if kind == "KeyError" else None
    )
    named = re.search(r"field '(\w+)'", text) or re.search(r"'(\w+)'\W*(Found.*)?$", text)
    return replace(
        failure,
        required_keys=(absent[1],) if absent and absent[1] else tuple(required),
        lost_tensor=absent and absent[2],
        named_key=named and named[1],
        needs_repo_code="trust_remote_code" in text or "custom code" in text,
    )


def raise_if_ours(error: BaseException) -> None:
    """A name or an argument that we use, and that this release of the runtime lacks."""
    if isinstance(error, Obstacle):
        raise error
    *_, (frame, _line) = (None, 0), *traceback.walk_tb(error.__traceback__)
    if frame is None or not frame.f_globals["__name__"].startswith(__name__.rsplit(".", 2)[0]):
        return
    lacks_name = isinstance(error, AttributeError) and isinstance(error.obj, ModuleType)
    of_a_function = isinstance(error, TypeError) and re.match(
        r"\S+\(\) (got|takes|missing)", str(error)
    )
    if lacks_name or of_a_function or isinstance(error, ImportError):
        raise Obstacle(f"this release of the runtime is not supported ({one_line(error)})")


def _import_failure(error: BaseException, message: str) -> tuple[Phase, str]:
    # mlx-lm 0.32.2 reports any ImportError as an unsupported type, and its olmo module exits.
    cause = error if isinstance(error, ImportError) else error.__cause__
    package = getattr(cause, "name", None)
    if isinstance(error, SystemExit):
        return "dependency", "its module exits on import, for want of an optional package"
    if isinstance(cause, ImportError) and package and not package.startswith("mlx_"):
        raise Obstacle(f"this architecture needs the package `{package}`; install it")
    return "unsupported", message
